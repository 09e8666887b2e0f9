import sys

from attestream import Ledger

CELSIUS = {"Oslo": 4, "Lisbon": 17}

with Ledger() as ledger, ledger.attach() as run:
    question = sys.stdin.read()
    if city := next((name for name in CELSIUS if name in question), None):
        with run.tool("weather", input={"city": city}) as call:
            call.output = CELSIUS[city]
        run.finish(f"It is {call.output} degrees in {city}.")
    else:
        run.stop("awaiting_input", "Which city?")
