#!/bin/sh
# Usage: sh no_sdk.sh GATEWAY NAMESPACE
set -e
curl -sS --fail-with-body --noproxy 127.0.0.1 -H 'Content-Type: application/json' \
  --data-binary @- "$1/api/v1/$2/events" <<'END'
[{"id": "1", "type": "run.started", "subject": "run/nightly-1", "data": {"input": "Rotate the logs"}},
 {"id": "2", "type": "run.step", "subject": "run/nightly-1", "data": {"name": "logrotate", "kind": "tool"}},
 {"id": "3", "type": "run.stopped", "subject": "run/nightly-1", "data": {"reason": "completed", "claim": "complete"}}]
END
