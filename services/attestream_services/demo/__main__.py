import asyncio

from attestream_services.demo.agents import keep_busy

asyncio.run(keep_busy())
