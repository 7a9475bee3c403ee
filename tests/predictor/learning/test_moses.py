"""Adapting a network, and taking its weights in and out of a predictor. The timings are invented."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from timings import kernel_rows, quiet, schedule_records

from cdmpp.predictor.learning.adapt import Recipe, Steadiness, _domain_loss, adapt, transferable
from cdmpp.predictor.learning.fit import predicted
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.learning.weights import read_members, with_members
from cdmpp.predictor.settings import METHODS
from cdmpp.predictor.trained import run_network, shipped_predictor
from cdmpp.profiler.training.dataset import kernel_dataset, schedule_dataset


@pytest.fixture(scope="module")
def target():
    return schedule_dataset(schedule_records("a100", slowdown=4), quiet, Counter()).samples


@pytest.fixture(scope="module")
def members(target):
    return read_members(shipped_predictor(), target)


def error(network, samples):
    return np.median(np.abs(predicted([network], samples.inputs).latency_us / samples.latency_us - 1))


def flat(network):
    return torch.cat([weight.detach().flatten() for weight in network.parameters()])


def test_the_weights_that_are_read_predict_as_the_file_does(members, target):
    np.testing.assert_allclose(predicted(members, target.inputs), shipped_predictor().predict(target.inputs), rtol=1e-3)


def test_the_file_that_is_written_predicts_as_the_adapted_networks_do(members, target):
    adapted = [adapt(x, target, target.inputs, Recipe("finetune", most_steps=3), 0) for x in members]
    session = onnxruntime.InferenceSession(with_members(shipped_predictor(), adapted))
    outputs = run_network(session, target.inputs)
    np.testing.assert_allclose(target.inputs.prediction(outputs), predicted(adapted, target.inputs), rtol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_learns_a_slower_device_and_leaves_the_start_alone(members, target, method):
    known, unseen, before = target.take(slice(240)), target.take(slice(240, None)), flat(members[0])
    network = adapt(members[0], known, target.inputs, Recipe(method), 0)
    assert error(network, unseen) < 0.15 < 0.5 < error(members[0], unseen)
    assert torch.equal(flat(members[0]), before)


def test_the_head_for_libraries_is_read_adapted_and_written():
    rows = kernel_dataset(kernel_rows("mine", "rtx-5090", overhead=10), quiet).samples
    slow, shipped = Samples.of(rows.inputs, 2 * rows.latency_us), shipped_predictor()
    starts, known = read_members(shipped, slow), np.arange(len(slow)) % 4 > 0
    np.testing.assert_allclose(predicted(starts, slow.inputs), shipped.predict(slow.inputs), rtol=1e-3)
    adapted = [adapt(start, slow.take(known), slow.inputs, Recipe(), 0) for start in starts]
    assert error(adapted[0], slow.take(~known)) < 0.15 < 0.5 < error(starts[0], slow.take(~known))
    outputs = run_network(onnxruntime.InferenceSession(with_members(shipped, adapted)), slow.inputs)
    np.testing.assert_allclose(slow.inputs.prediction(outputs), predicted(adapted, slow.inputs), rtol=1e-3)


def test_the_ticket_is_the_weights_with_the_largest_product_with_their_gradient():
    weights = torch.nn.Parameter(torch.tensor([10.0, 1.0, -2.0, 0.1, 5.0]))
    loss = weights @ torch.tensor([0.01, 1.0, 1.0, 3.0, 0.0])
    assert transferable(loss, [weights], 0.5)[0].tolist() == [False, True, True, False, False]


def test_outside_the_ticket_weights_only_decay(members, target):
    recipe, before = (
        Recipe("moses", least_steps=10, most_steps=10, phases=1, transferable=0.2, decay=0),
        flat(members[0]),
    )
    still = flat(adapt(members[0], target, target.inputs, recipe, 0)) == before
    assert 0.78 < still.float().mean() < 0.85
    shrunk = (flat(adapt(members[0], target, target.inputs, replace(recipe, decay=10), 0)) / before)[still]
    assert shrunk.max() < 0.99 and shrunk.max() - shrunk.min() < 1e-5


def test_the_adversary_reverses_the_gradient_for_the_encoders():
    critic, codes = torch.nn.Linear(1, 1, bias=False), torch.tensor([[1.0], [-1.0]], requires_grad=True)
    critic.weight.data.fill_(1)
    _domain_loss(critic, codes[:1], codes[1:], 0.5).backward()
    # A step down the gradient sharpens the critic, and draws the two codes together.
    assert (
        critic.weight.grad < 0 and codes.grad[0] == pytest.approx(-0.25 * critic.weight.grad.item()) == -codes.grad[1]
    )


def test_measuring_stops_once_three_rounds_agree():
    steadiness, verdicts = Steadiness(0.02), []
    for factor in (2, 1, 1.01, 0.99, 1.2):
        steadiness.add(factor * np.array([1.0, 100.0]))
        verdicts.append(steadiness.is_steady)
    assert verdicts == [False, False, False, True, False]
