"""Prints each run's state as it changes. Usage: python follow_changes.py NATS_URL NAMESPACE"""

import asyncio
import json
import sys

import nats


async def follow(url: str, namespace: str) -> None:
    connection = await nats.connect(url)
    notices = await connection.subscribe(f"attest.view.{namespace}.lineage")
    await connection.flush()
    print("following", flush=True)
    seen = 0
    async for message in notices.messages:
        notice = json.loads(message.data)
        position, previous = int(notice["position"]), int(notice["previous"] or 0)
        if seen and not 0 < previous <= seen:
            print("missed some changes: read everything again", flush=True)
        seen = max(seen, position) if previous else position
        for subject in notice["subjects"]:
            kind, _, run_id = subject.partition("/")
            if kind == "run":
                query = json.dumps({"run": run_id, "after": notice["position"]}).encode()
                run = json.loads((await connection.request(f"attest.query.{namespace}.run", query, 15)).data)
                print(json.dumps([run_id, run.get("state")]), flush=True)


asyncio.run(follow(*sys.argv[1:]))
