"""Tracing: symbolic arrays, type inference and graph rewrites."""
