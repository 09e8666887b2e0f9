from uuid import uuid4

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from stage import get_weather, refund, reindex, scene

from attestream import Ledger
from attestream.integrations.langchain import instrument

ledger = Ledger()
instrument(ledger)

agent = create_agent(
    "openai:gpt-4o",
    [get_weather, refund, reindex],
    middleware=[HumanInTheLoopMiddleware({"refund": True})],
    checkpointer=InMemorySaver(),
)


def ask(prompt):
    thread = {"configurable": {"thread_id": uuid4().hex}}
    agent.invoke({"messages": prompt}, thread)
    return thread


with scene("recorded", ledger, city="Oslo"):
    ask("What is the weather in Oslo?")

with scene("blocked", ledger, city="Oslo"), ledger.run(block_tools=["get_weather"]):
    ask("What is the weather in Oslo?")

with scene("over budget", ledger, city="Oslo"), ledger.run(max_cost_usd=0.05):
    ask("What is the weather in Oslo?")

with scene("cancelled", ledger, "reindex"), ledger.run():
    ask("Rebuild the index.")

with scene("paused", ledger, "refund", order="A1"):
    with ledger.run() as paused:
        thread = ask("Refund order A1.")
    with ledger.continue_run(paused.id):
        agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread)
