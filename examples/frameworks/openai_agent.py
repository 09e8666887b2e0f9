from agents import Agent, Runner, function_tool, set_tracing_disabled
from stage import get_weather, refund, reindex, scene

from attestream import Ledger
from attestream.integrations.openai_agents import instrument

ledger = Ledger()
instrument(ledger)

set_tracing_disabled(True)  # or the framework uploads its own traces to OpenAI
tools = [function_tool(get_weather), function_tool(refund, needs_approval=True), function_tool(reindex)]
agent = Agent("helper", model="gpt-4o", tools=tools)


def ask(prompt):
    return Runner.run_sync(agent, prompt)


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
        state = result.to_state()
        state.approve(result.interruptions[0])
        Runner.run_sync(agent, state)
