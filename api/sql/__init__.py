"""SQL queries and scripts as steps of a job. These modules import sqlglot, so only a job with SQL loads them."""
