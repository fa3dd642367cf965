"""Work that varies, or touches little. Each file has one kind of job, and `ROWS` to measure it with."""
