-- Reads a log once, and writes its server errors and its slow requests to two directories.
CREATE TEMPORARY TABLE log_lines (line STRING)
WITH ('connector' = 'filesystem', 'path' = 'access.log', 'format' = 'raw');

CREATE TEMPORARY VIEW requests AS
SELECT
    REGEXP_EXTRACT(line, '"\w+ (\S+)"', 1) AS path,
    CAST(REGEXP_EXTRACT(line, '" (\d{3}) ', 1) AS INT) AS status,
    CAST(REGEXP_EXTRACT(line, '(\d+)ms$', 1) AS INT) AS duration_ms
FROM log_lines;

CREATE TABLE errors (path STRING NOT NULL, status INT)
WITH ('connector' = 'filesystem', 'path' = 'errors', 'format' = 'json');

CREATE TABLE slow_requests (path STRING, seconds DECIMAL(6, 1) COMMENT 'Rounded half up')
WITH ('connector' = 'filesystem', 'path' = 'slow_requests', 'format' = 'csv');

EXECUTE STATEMENT SET
BEGIN
    INSERT INTO errors SELECT path, status FROM requests WHERE status >= 500;
    INSERT INTO slow_requests SELECT path, duration_ms / 1000.0 FROM requests WHERE duration_ms > 1000;
END;
