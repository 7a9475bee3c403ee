"""On a CPU, measure the schedules that an estimate would pick, and now and then one that it would not."""

from collections.abc import AsyncIterator, Callable, Iterable
from random import Random

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.programs.ast_cache import write_cached
from cdmpp.e2e.programs.program import Scheduled, definition_of, seeded_programs
from cdmpp.predictor.ast.compact import CompactAst
from cdmpp.predictor.ast.cpu_leaves import cpu_ast
from cdmpp.predictor.inputs import Inputs, Prediction, schedule_inputs
from cdmpp.profiler.measuring.profiler import Candidate, Profiler
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
from cdmpp.profiler.measuring.workers.process import WorkerError

_EXPLORING = 0.2  # the share of tasks that get a random schedule too


async def picks(
    profiler: Profiler, runnables: Iterable[RunnableTask], predict: Callable[[Inputs], Prediction]
) -> AsyncIterator[Candidate]:
    for runnable in runnables:
        try:
            definition, asts = await profiler.prepare(seeded_traces, runnable.task, profiler.device.sm_count)
        except WorkerError as error:
            profiler.skipped[runnable] = str(error)
            continue
        traces, random = list(asts), Random(runnable.task.key)
        times = predict(schedule_inputs(list(asts.values()), [profiler.device] * len(asts)))
        chosen, other = [traces[int(times.cautious_us.argmin())]], random.choice(traces)
        if random.random() < _EXPLORING:
            chosen.append(other)
        write_cached({Scheduled("metaschedule", definition, trace, on_cpu=True): asts[trace] for trace in chosen})
        for trace in dict.fromkeys(chosen):
            yield Candidate(runnable, definition, trace)


def seeded_traces(task: Task, cores: int) -> tuple[str, dict[str, CompactAst]]:
    from cdmpp.e2e.schedules.metaschedule.sampling import trace_text
    from cdmpp.predictor.ast.from_tir import loop_tree

    schedules = {trace_text(schedule := program.tir()): schedule for program in seeded_programs(task, cores)}
    return definition_of(task), {trace: cpu_ast(loop_tree(schedule)) for trace, schedule in schedules.items()}
