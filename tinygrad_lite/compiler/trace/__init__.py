"""Tracing: symbolic arrays, promotion and graph rewrites."""
