"""The same small agent in each framework, written as its own docs write it, and each way to run it."""

import asyncio
from dataclasses import dataclass
from uuid import uuid4

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command


@dataclass
class Driver:
    """`ask` and `approve` give the answer, or None at a pause."""

    mode: str

    def __str__(self):
        return f"{type(self).__name__}-{self.mode}"

    def ask(self, agent, prompt="What is the weather in Oslo?"):
        return self.run(agent, self.prompt(prompt))

    def approve(self, agent):
        return self.run(agent, self.approval())

    def reject(self, agent, why):
        return self.run(agent, self.rejection(why))

    def run(self, agent, given):
        return (
            self.run_sync(agent, given) if self.mode == "sync" else asyncio.run(self.run_async(agent, given))
        )


class LangGraph(Driver):
    def agent(self, *tools, name="helper", approve=False, sub_agent=None):
        def delegate(question: str):
            """Ask the expert."""
            return sub_agent.invoke({"messages": question})["messages"][-1].text

        return create_agent(
            ChatOpenAI(model="gpt-4o", stream_usage=True),
            [delegate] if sub_agent else tools,
            system_prompt="Be brief.",
            name=name,
            middleware=[HumanInTheLoopMiddleware({"refund": True})] if approve else [],
            checkpointer=InMemorySaver() if approve else None,
        )

    def prompt(self, text):
        self.config = {"configurable": {"thread_id": uuid4().hex}, "recursion_limit": 10}
        return {"messages": text}

    def approval(self):
        return Command(resume={"decisions": [{"type": "approve"}]})

    def rejection(self, why):
        return Command(resume={"decisions": [{"type": "reject", "message": why}]})

    def run_sync(self, agent, given):
        return agent.invoke(given, self.config)["messages"][-1].text or None

    async def run_async(self, agent, given):
        if self.mode == "async":
            return (await agent.ainvoke(given, self.config))["messages"][-1].text or None
        chunks = [chunk async for chunk, _ in agent.astream(given, self.config, stream_mode="messages")]
        return (
            "".join(each.text for each in chunks if each.type != "tool" and each.id == chunks[-1].id) or None
        )


class OpenAIAgents(Driver):
    def agent(self, *tools, name="helper", approve=False, sub_agent=None):
        tools = [agents.function_tool(tool, needs_approval=approve) for tool in tools]
        tools += [sub_agent.as_tool("delegate", "Ask the expert.")] if sub_agent else []
        return agents.Agent(name, instructions="Be brief.", model="gpt-4o", tools=tools)

    def prompt(self, text):
        return text

    def approval(self):
        state = self.result.to_state()
        for pending in self.result.interruptions:
            state.approve(pending)
        return state

    def rejection(self, why):
        state = self.result.to_state()
        for pending in self.result.interruptions:
            state.reject(pending, rejection_message=why)
        return state

    def run_sync(self, agent, given):
        self.result = agents.Runner.run_sync(agent, given)
        return self.result.final_output

    async def run_async(self, agent, given):
        if self.mode == "async":
            self.result = await agents.Runner.run(agent, given, max_turns=5)
        else:
            self.result = agents.Runner.run_streamed(agent, given, max_turns=5)
            async for _ in self.result.stream_events():
                pass
        return self.result.final_output


class PydanticAI(Driver):
    def agent(self, *tools, name="helper", approve=False, sub_agent=None):
        async def delegate(question: str):
            """Ask the expert."""
            return (await sub_agent.run(question)).output

        return pydantic_ai.Agent(
            "openai-chat:gpt-4o",
            name=name,
            instructions="Be brief.",
            tools=[delegate]
            if sub_agent
            else [pydantic_ai.Tool(t, requires_approval=approve) for t in tools],
            output_type=[str, pydantic_ai.DeferredToolRequests],
        )

    def prompt(self, text):
        return {"user_prompt": text, "usage_limits": pydantic_ai.UsageLimits(request_limit=5)}

    def rejection(self, why):
        return self.approval(pydantic_ai.ToolDenied(why))

    def approval(self, answer=True):
        approvals = {call.tool_call_id: answer for call in self.output.approvals}
        results = pydantic_ai.DeferredToolResults(approvals=approvals)
        return {"message_history": self.history, "deferred_tool_results": results}

    def _ended(self, result, output):
        self.history, self.output = result.all_messages(), output
        return output if isinstance(output, str) else None

    def run_sync(self, agent, given):
        return self._ended(result := agent.run_sync(**given), result.output)

    async def run_async(self, agent, given):
        if self.mode == "async":
            return self._ended(result := await agent.run(**given), result.output)
        async with agent.run_stream(**given) as result:
            return self._ended(result, await result.get_output())


FRAMEWORKS = (LangGraph, OpenAIAgents, PydanticAI)
EVERY_WAY = [framework(mode) for framework in FRAMEWORKS for mode in ("sync", "async", "stream")]
EACH_FRAMEWORK = [framework("async") for framework in FRAMEWORKS]


def get_weather(city: str):
    """The weather in a city."""
    return f"sunny in {city}"


def refund(order: str):
    """Refund an order."""
    return f"refunded {order}"


def forbidden(order: str):
    """Refund an order."""
    raise SystemExit("a forbidden tool ran")  # no framework turns this into a result


forbidden.__name__ = "refund"


def steps(ledger, run):
    return [f"{step['name']} {step['status']}" for step in ledger.steps(run.id)]


def ending(ledger, run):
    record = ledger.get_run(run.id)
    return record.stop_reason, *record.flags
