"""The expected output of each query, as DuckDB SQL.

The window boundaries of q12 depend on processing time, so its expected output is each bidder's total over all windows.
"""

EXPECTED_SQL = {
    "q0": "SELECT auction, bidder, price, ts FROM bid",
    "q1": "SELECT auction, bidder, price * 908 // 1000, ts FROM bid",
    "q2": "SELECT auction, price FROM bid WHERE auction % 123 = 0",
    "q3": """
        SELECT name, city, state, auction.id FROM person JOIN auction ON seller = person.id
        WHERE state IN ('OR', 'ID', 'CA') AND category = 10""",
    "q4": """
        WITH winner AS (
            SELECT category, expires, max(price) AS price FROM auction JOIN bid ON bid.auction = auction.id
            WHERE bid.ts BETWEEN auction.ts AND expires GROUP BY id, category, expires)
        SELECT DISTINCT category, (expires // 10000 + 1) * 10000, sum(price) OVER so_far // count(*) OVER so_far
        FROM winner WINDOW so_far AS (PARTITION BY category ORDER BY expires // 10000)""",
    "q5": """
        SELECT auction, (ts // 2000 + ahead) * 2000 AS window_end, count(*) AS n FROM bid, range(1, 6) steps(ahead)
        GROUP BY 1, 2 QUALIFY row_number() OVER (PARTITION BY window_end ORDER BY n DESC, auction) = 1""",
    "q7": """
        SELECT auction, bidder, price, ts FROM bid
        QUALIFY row_number() OVER (PARTITION BY ts // 10000 ORDER BY price DESC, auction, bidder, ts) = 1""",
    "q8": """
        SELECT id, name, ts // 10000 * 10000 FROM person
        SEMI JOIN auction ON seller = person.id AND auction.ts // 10000 = person.ts // 10000""",
    "q11": """
        WITH gaps AS (SELECT *, coalesce(ts - lag(ts) OVER (PARTITION BY bidder ORDER BY ts), 0) AS gap FROM bid),
        sessions AS (SELECT *, sum((gap > 10000)::INT) OVER (PARTITION BY bidder ORDER BY ts) AS session FROM gaps)
        SELECT bidder, min(ts), max(ts) + 10000, count(*) FROM sessions GROUP BY bidder, session""",
    "q12": "SELECT bidder, count(*) FROM bid GROUP BY 1",
}


def build_expected_sql(name, directory):
    """Return the SQL for the query `name` over the files in `directory`."""
    directory = str(directory).replace("'", "''")
    tables = (
        f"{event_type} AS (FROM read_csv('{directory}/{event_type}/*.csv'))"
        for event_type in ("person", "auction", "bid")
    )
    return f"WITH {', '.join(tables)} FROM ({EXPECTED_SQL[name]})"
