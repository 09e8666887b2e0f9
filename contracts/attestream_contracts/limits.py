"""Every size that the ledger enforces. `docs/reference/settings.md` states them for users."""

KIB = 1024
MIB = 1024 * KIB

MAX_NAME_BYTES = 256
"""A chain's id, and an event's `id`, `source` and `type`."""

MAX_INLINE_FIELD_BYTES = 64 * KIB
"""A larger field becomes an attachment, if it may be one."""

MAX_INLINE_DATA_BYTES = 256 * KIB
"""What stays in `data`. The rest of a message is room for what the ledger adds."""

MAX_MESSAGE_BYTES = 512 * KIB
"""A commit, or a part of a request or answer. The broker closes a connection that passes 1 MiB."""

MAX_CARRIED_BYTES = 4 * MIB
"""The large fields that one commit carries compressed. Others, and private ones, go to the object store."""

MAX_ATTACHMENT_BYTES = 64 * MIB
"""One field."""
MAX_REQUEST_BYTES = 160 * MIB
"""One append."""
MAX_REQUEST_EVENTS = 50_000
"""In one append."""
MAX_NESTING_LEVELS = 128
"""Of an event's JSON."""

MAX_EVENT_FIELDS = 100_000
"""The keys of `data` itself. More could not fit an entry, and are refused before they are read."""

MAX_OTLP_BYTES = 64 * MIB
"""A request to `/v1/traces`, once it is inflated."""

MAX_OTLP_VALUES = 2_000_000
"""The fields and list items of one OTLP request. An attribute takes four."""

MAX_OTLP_RECORDS = 200_000
"""The resources, scopes, spans, span events, links and log records of one OTLP request, together."""

MAX_HELD_BYTES = 512 * MIB
"""The requests that one gateway holds at once; and as much again of the answers that it is sending."""

MAX_BODY_SILENCE_S = 60.0
"""A client that stalls for this long in the middle of a body gives up its share of that."""

MAX_READER_SILENCE_S = 30.0
"""A client may take nothing of an answer for this long. Within as long again, its connection is dropped."""

MAX_HEAD_BYTES = 1 * MIB
"""A request's address and headers."""

MAX_OPEN_REQUESTS = 10_000
"""Under way in one instance of a service. Past this it answers `overloaded`."""
MAX_OPEN_BYTES = 64 * MIB
"""The size of those requests together."""

MAX_WAITING_EVENTS = 200_000
"""In one ledger. A small event takes many times its size in memory, so bytes alone bound too little."""

MAX_EXPECTED_NAMES = 1000
"""In each list of `expects`. The stop names those that never came, and must still fit an entry."""

MAX_LABEL_FILTERS = 100
"""In one query."""

DEFAULT_PAGE_ITEMS = 100
"""Without `limit`."""
MAX_PAGE_ITEMS = 10_000
"""The largest `limit`."""
MAX_PAGE_BYTES = 8 * MIB
"""A page ends early, with a cursor, once it holds this much."""

MAX_SHOWN_ATTACHMENT_BYTES = 1 * MIB
"""A view of a run or of steps holds the content of attachments up to this size."""

CLUSTER_ERASURE_S = 300.0
"""Until the running servers of a cluster have dropped a destroyed key from their replication logs."""

MAX_WAIT_S = 10.0
"""How long a read waits for its projector to reach `after`."""

MAX_QUERY_CHARS = 200
"""A search's text."""
MAX_SCANNED_CHARS = 2000
"""In this much of a run's labels, input, task and summary, a search also finds the middle of a word."""

MAX_COMPARED_STEPS = 50_000
"""What `diff` reads of each run, with those that it spawned. Past this it does not call two runs the same."""
MAX_COMPARED_BYTES = 64 * MIB
"""The size of those steps together."""
MAX_COMPARED_RUNS = 500
"""The runs that they belong to."""

MAX_NOTICE_STREAMS = 10_000
"""`/notices` on one gateway."""
MAX_LIVE_STREAMS = 1000
"""`/live` on one gateway."""
MAX_LIVE_BYTES = 1 * MIB
"""The recent changes of a namespace from which a live stream can resume."""

MAX_TOKEN_REQUESTS_PER_S = 1000
"""Of one token on one gateway. They may all come at once."""

MAX_TOKEN_LIVE_STREAMS = MAX_LIVE_STREAMS // 4
"""One token's share."""
MAX_TOKEN_NOTICE_STREAMS = MAX_NOTICE_STREAMS // 4
"""One token's share."""
MAX_TOKEN_OPEN_REQUESTS = MAX_OPEN_REQUESTS // 4
"""What one token may hold open on one gateway, so that it leaves room for the others."""

DEFAULT_POLL_S = 25.0
"""A long poll without `wait`."""
MAX_POLL_S = 60.0
"""How long a long poll for a cancel request may wait."""


MAX_STEP_BYTES = 1 * MIB
"""A step as readers see it. Beyond this, its oldest fields of a producer's own are only on its chain."""

MAX_TRACE_BYTES = 64 * MIB
"""A trace that is asked for. An exported run's file has no limit."""
