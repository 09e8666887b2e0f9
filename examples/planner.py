import json
import sys
from http.client import HTTPConnection

from attestream import Ledger

search = HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=30)

with Ledger(source="planner") as ledger:
    with ledger.run("Why is checkout slow?", role="planner") as run:
        run.step("planned")
        search.request("GET", "/search?q=checkout", headers=run.headers)
        run.finish(json.load(search.getresponse())[0])
    print([step["name"] for step in ledger.steps(run.id)])
