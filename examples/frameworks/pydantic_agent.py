from pydantic_ai import Agent, DeferredToolRequests, Tool
from stage import get_weather, refund, reindex, scene

from attestream import Ledger
from attestream.integrations.pydantic_ai import instrument

ledger = Ledger()
instrument(ledger)

tools = [get_weather, Tool(refund, requires_approval=True), reindex]
agent = Agent("openai:gpt-4o", tools=tools, output_type=[str, DeferredToolRequests])


def ask(prompt):
    return agent.run_sync(prompt)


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
        result = ask("Refund order A1.")
    with ledger.continue_run(paused.id):
        approved = result.output.build_results(approve_all=True)
        agent.run_sync(message_history=result.all_messages(), deferred_tool_results=approved)
