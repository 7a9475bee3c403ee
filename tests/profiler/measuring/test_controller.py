"""DOPpler against a fake timer, whose times are made up and go into no store."""

import asyncio
from collections import Counter
from random import Random

import pytest

from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring import controller
from cdmpp.profiler.measuring.backends.backend import Failure, TimingJob
from cdmpp.profiler.measuring.bench import BenchLostError
from cdmpp.profiler.measuring.doppler import Doppler
from cdmpp.profiler.measuring.profiler import streamed
from cdmpp.profiler.measuring.timing import QUICK, Budget, RunTiming, repeat


class FakeBench:
    """Candidate n takes 100 + n us alone. `effect` gives its slowdown in a wave, or a Failure, or loses the bench."""

    host = None

    def __init__(self, effect=lambda number, degree: 1, capacity=64):
        self.effect, self.capacity, self.waves = effect, capacity, []

    async def time(self, jobs, budget, report):
        self.waves.append([job.binary for job in jobs])
        await asyncio.sleep(0)
        for place, number in enumerate(self.waves[-1]):
            effect = self.effect(number, len(jobs))
            report(place, effect if isinstance(effect, Failure) else RunTiming(((100 + number) * effect,), 1 / effect))

    @property
    def degrees(self):
        """Of the waves that brought new candidates."""
        seen = set()
        return [len(wave) for wave in self.waves if wave[0] not in seen and not seen.update(wave)]


def measured(count, *benches, parallel=None, ending=BenchLostError):
    results = {}

    async def build(number):
        return TimingJob(number, None)

    async def serve(doppler, bench):
        with pytest.raises(ending):
            await doppler.serve(bench)

    async def main():
        doppler = Doppler(build, lambda new: results.update({r.candidate: r for r in new}), 2, parallel)
        serving = [asyncio.create_task(serve(doppler, bench)) for bench in benches]
        await asyncio.wait_for(doppler.measure(streamed(range(count))), 60)
        for task in serving:
            task.cancel()

    asyncio.run(main())
    assert sorted(results) == list(range(count))
    return results


def errors(results):
    return [result.outcome.latency_us / (100 + number) - 1 for number, result in results.items()]


def test_the_degree_follows_the_papers_trace():
    degree, trace = controller.Degree(128), []
    for contention in (0, 0, 0, 0.1, 0):
        degree.update(contention, 0)
        trace.append(degree.value)
    assert trace == [14, 27, 40, 32, 35]


def test_it_grows_without_contention_and_times_a_fifth_again():
    results = measured(600, bench := FakeBench())
    assert bench.degrees[:8] == [1, 14, 14, 27, 40, 53, 64, 64]
    assert max(map(abs, errors(results))) == 0
    assert 0.2 <= sum(map(len, bench.waves)) / 600 - 1 < 0.22
    assert all(result.contention == 0 for result in results.values() if result.degree > 1)


def test_it_backs_off_to_where_contention_starts_and_keeps_no_slowed_time():
    results = measured(3000, bench := FakeBench(lambda _, degree: 1.3 if degree > 8 else 1))
    assert bench.degrees[1] == 14
    assert 6 <= sum(bench.degrees[-100:]) / 100 <= 10
    assert max(map(abs, errors(results))) == 0


def test_it_reaches_one_and_seldom_probes_again():
    results = measured(3000, bench := FakeBench(lambda _, degree: 1 + 0.5 * (degree > 1)))
    assert Counter(bench.degrees[-1000:])[1] > 950
    assert {result.degree for result in results.values()} == {1}
    assert max(map(abs, errors(results))) == 0


def test_it_grows_again_when_contention_ends():
    measured(3000, bench := FakeBench(lambda number, degree: 1.5 if degree > 1 and number < 600 else 1))
    assert 1 in bench.degrees[20:] and bench.degrees[-2] == 64


def test_noise_that_cancels_is_no_contention():
    random = Random(0)
    measured(2000, bench := FakeBench(lambda *_: random.uniform(0.94, 1.06)))
    assert bench.degrees[-2] == 64


def test_a_passing_disturbance_is_no_contention_since_it_does_not_come_back():
    seen = set()
    measured(600, bench := FakeBench(lambda number, _: 1 if number in seen or seen.add(number) or number > 60 else 1.4))
    assert bench.degrees[:8] == [1, 14, 14, 27, 40, 53, 64, 64]


def test_failures_that_only_company_causes_lower_the_degree_and_are_not_recorded():
    out_of_memory = Failure("error", "out of memory")
    bench = FakeBench(lambda number, degree: out_of_memory if degree > 4 and number % 3 == 0 else 1)
    assert all(isinstance(result.outcome, RunTiming) for result in measured(1500, bench).values())
    assert max(bench.degrees[-100:]) <= 8


def test_a_candidate_that_fails_alone_too_is_recorded_and_lowers_nothing():
    results = measured(600, bench := FakeBench(lambda number, _: Failure("crash", "") if number % 7 == 3 else 1))
    assert [n for n, result in sorted(results.items()) if isinstance(result.outcome, Failure)] == list(range(3, 600, 7))
    assert max(bench.degrees) == 64


def test_an_outlier_is_always_timed_again():
    results = measured(400, FakeBench(lambda number, degree: 1.2 if number % 50 == 7 and degree > 1 else 1))
    assert max(map(abs, errors(results))) == 0


def test_a_fixed_degree_stays_and_is_still_checked():
    results = measured(120, bench := FakeBench(lambda _, degree: 1 + 0.5 * (degree > 1)), parallel=4)
    assert set(bench.degrees) == {4}
    assert max(map(abs, errors(results))) == 0


def lose(*_):
    raise BenchLostError("gone")


def test_the_candidates_of_a_lost_bench_go_to_another():
    lost, other = FakeBench(lambda number, _: lose() if number > 40 else 1), FakeBench()
    assert max(map(abs, errors(measured(300, lost, other)))) == 0
    assert set(lost.waves[-1]) & {number for wave in other.waves for number in wave}


@pytest.mark.parametrize("parallel", [1, 8])
def test_a_candidate_that_takes_every_bench_down_is_given_up_and_no_other(parallel):
    benches = [FakeBench(lambda number, _: lose() if number == 5 else 1) for _ in range(4)]
    results = measured(40, *benches, parallel=parallel)
    assert {n: r.outcome.status for n, r in results.items() if isinstance(r.outcome, Failure)} == {5: "crash"}


def test_an_unfit_bench_is_not_held_against_its_candidates():
    def unfit(*_):
        raise DeviceError("No linker.")

    assert errors(measured(1, *(FakeBench(unfit) for _ in range(4)), FakeBench(), ending=DeviceError)) == [0]


def test_each_side_of_the_median_has_its_own_spread():
    shares = [0.5, 0.6, 0.7, 0.8, 0.9, 0.9, 0.9, 0.91, 1.2]
    assert controller.outliers([RunTiming((1,), share) for share in shares]) == [8]
    assert controller.outliers([RunTiming((time,), 1) for time in (1, 1, 1, 1000)]) == []


def fake_repeat(seconds_of_a_call, budget=QUICK):
    now = [0.0]

    def run(calls):
        now[0] += (seconds := calls * seconds_of_a_call())
        return seconds

    return repeat(run, budget, lambda: now[0]), now[0]


def test_a_steady_program_stops_early_and_a_noisy_one_goes_on():
    steady, steady_s = fake_repeat(lambda: 1e-5)
    assert (len(steady.repeats_us), steady.latency_us) == (QUICK.least_repeats, pytest.approx(10))
    random = Random(0)
    noisy, noisy_s = fake_repeat(lambda: 1e-5 * random.uniform(0.5, 1.5))
    assert steady_s < QUICK.most_s / 2 and QUICK.most_s <= noisy_s < 1.5 * QUICK.most_s
    assert noisy.latency_us == pytest.approx(10, rel=0.2)


def test_a_slow_program_runs_twice_and_its_first_call_counts_only_if_it_was_not_cold():
    assert fake_repeat(iter([2, 2]).__next__)[0].repeats_us == (2e6, 2e6)
    assert fake_repeat(iter([3, 2]).__next__)[0].repeats_us == (2e6,)


def test_a_least_time_is_kept():
    assert 1 <= fake_repeat(lambda: 0.01, Budget(0, 3, 0.01, 5, least_s=1))[1] < 1.02
