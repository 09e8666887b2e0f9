import sys

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from attestream import AsyncLedger
from attestream.asgi import RunMiddleware

ledger = AsyncLedger(source="search")


@ledger.tool
async def look_up(query: str) -> list[str]:
    return [f"runbook: {query}"]


async def search(request: Request) -> JSONResponse:
    async with ledger.attach():  # with ledger.run(…), the work would be a child run
        hits = await look_up(request.query_params["q"])
    await ledger.flush()  # so that the step is stored before the caller can stop the run
    return JSONResponse(hits)


app = RunMiddleware(Starlette(routes=[Route("/search", search)]))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
