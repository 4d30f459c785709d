"""A replay: how the scores moved, step by step, as a member of the demo dropped its shortcut."""

import sys

import jaxattn

run = jaxattn.open_run(sys.argv[1] if len(sys.argv) > 1 else "checkpoints/binding")
timeline = next(member for member in run.phases() if member.heuristic_end)
end = timeline.heuristic_end

steps = [step for step in range(end - 50, end + 50) if step in run.steps]
scores = run.replay("scores", steps, members=[timeline.member])
moved = scores.symbolic.isel(member=0, step=-1) - scores.symbolic.isel(member=0, step=0)
print(f"Member {timeline.member}: change in symbolic score from step {steps[0]} to {steps[-1]}")
print(moved.to_pandas().round(3))
