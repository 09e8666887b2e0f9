"""Every copy agrees: the nodes with each other and with the gateway, the projections with their rebuild."""

from hashlib import sha256


def one_log(seen, _):
    for stream in sorted({name for replica in seen.replicas.values() for name in replica.streams}):
        digests = {node: replica.streams.get(stream) for node, replica in seen.replicas.items()}
        if len(set(digests.values())) != 1:
            yield f"the nodes differ in the bytes of {stream}: {digests}"
    disclosed = sha256()
    for line in seen.lines:
        disclosed.update(line.partition(b"\t")[0] + b"\n")
    for route, served in (("/log", seen.served_log), ("/log?disclosed=true", disclosed.hexdigest())):
        if others := [node for node, replica in seen.replicas.items() if replica.lines != served]:
            yield f"GET {route} is not what the files of {', '.join(others)} hold"


def projections_rebuild(seen, entries):
    for name in sorted(seen.projections.keys() | seen.rebuilt.keys()):
        if seen.projections.get(name) != seen.rebuilt.get(name):
            yield f"{name} differs from its rebuild"
    if (steps := sum(entry.type == "run.step" for entry in entries)) != seen.counted_steps:
        yield f"the log has {steps} steps, and the list of runs {seen.counted_steps}"
