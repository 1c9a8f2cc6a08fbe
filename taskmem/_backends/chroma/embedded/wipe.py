"""Takes deleted text out of Chroma's database file."""

import sqlite3

# Chroma's log keeps each write until the next flush of the index, which needs only the live records' vectors.
_SCRIPT = """
BEGIN;
DELETE FROM embeddings WHERE segment_id NOT IN (SELECT id FROM segments);
DELETE FROM embedding_metadata WHERE id NOT IN (SELECT id FROM embeddings);
DELETE FROM embeddings_queue WHERE substr(topic, -36) NOT IN (SELECT id FROM collections);
CREATE TEMPORARY VIEW applied AS
    SELECT log.seq_id, log.id, segments.id AS segment FROM embeddings_queue AS log
    JOIN segments ON segments.collection = substr(log.topic, -36) AND segments.scope = 'METADATA'
    JOIN collection_metadata AS ours ON ours.collection_id = segments.collection AND ours.key = 'taskmem'
    JOIN max_seq_id AS done ON done.segment_id = segments.id AND log.seq_id <= done.seq_id;
DELETE FROM embeddings_queue WHERE vector IS NOT NULL AND seq_id IN (
    SELECT seq_id FROM applied
    WHERE NOT EXISTS (SELECT 1 FROM embeddings WHERE segment_id = segment AND embedding_id = applied.id)
);
UPDATE embeddings_queue SET metadata = NULL WHERE seq_id IN (SELECT seq_id FROM applied);
COMMIT;
VACUUM;
"""


def wipe(database: sqlite3.Connection) -> None:
    """Drop the log's copies and the rows of dropped collections, then rewrite the file. Stop Chroma first."""
    database.executescript(_SCRIPT)
