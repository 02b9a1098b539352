"""Invalid specs, which the API server or the operator must refuse before any pod starts."""

import pytest

from rlhf_api.manifest import parse_job
from rlhf_api.outcomes import InvalidSpec
from rlhf_api.spec import NAME_RULE

pytestmark = pytest.mark.cluster


def manifest(name="job", **fields):
    spec = {"model": "m", "data": {"sources": [{"path": "p"}]}, "storage": {"claimName": "runs"}} | fields
    return {"apiVersion": "rlhf.dev/v1alpha1", "kind": "RLHFJob", "metadata": {"name": name}, "spec": spec}


def dry_run(kubectl, job):
    return kubectl.attempt("apply", "--dry-run=server", "-f", "-", objects=[job])


@pytest.mark.parametrize("name", ["7b-run", "llama-3.1", "a" * 43])
def test_a_bad_name_is_refused_on_apply(kubectl, name):
    assert NAME_RULE in dry_run(kubectl, manifest(name)).stderr


def test_a_job_that_reuses_itself_is_refused_on_apply(kubectl):
    assert "names this job itself" in dry_run(kubectl, manifest(reuseFrom="job")).stderr


def test_storage_is_required_on_apply(kubectl):
    assert "spec.storage: is required on a cluster" in dry_run(kubectl, manifest(storage=None)).stderr


@pytest.mark.parametrize(
    ("ppo", "valid"),
    [
        ({"samplesPerPrompt": 3}, False),
        ({"samplesPerPrompt": 3, "batchSize": 9}, True),
        ({"miniBatchSize": 24}, False),
        ({"miniBatchSize": 16}, True),
        ({"kl": {"coefficient": 0, "target": 6}}, False),
        ({"kl": {"coefficient": 0}, "guards": {"maxKl": 20}}, False),
        ({"kl": {"coefficient": 1, "target": 6}, "guards": {"maxKl": 20}}, True),
        ({"maxSteps": 5, "critic": {"warmupSteps": 5}}, False),
        ({"maxSteps": 5, "critic": {"warmupSteps": 4}}, True),
    ],
)
def test_cel_rules_agree_with_the_parser(kubectl, ppo, valid):
    job = manifest(ppo=ppo)
    answer = dry_run(kubectl, job)
    assert (answer.returncode == 0) == valid, answer.stderr
    if valid:
        parse_job(job)
    else:
        assert "spec.ppo." in answer.stderr
        with pytest.raises(InvalidSpec):
            parse_job(job)


def test_a_conflict_in_a_phase_that_does_not_run_is_accepted(kubectl):
    assert dry_run(kubectl, manifest(phases=["sft"], ppo={"miniBatchSize": 24})).returncode == 0


def test_explain_gives_a_description_and_the_default(kubectl):
    text = " ".join(kubectl("explain", "rlhfjob.spec.ppo.kl.coefficient").split())
    assert "penalty for KL divergence" in text
    assert "Default: 0.1." in text


def test_a_misspelt_field_gets_the_parsers_message_and_an_edit_cures_it(kubectl, submit):
    job = submit("misspelt", stand_in=True, phases=["sft"], sft={"learningRte": 0.1})

    status = job.wait_for("Failed")

    with pytest.raises(InvalidSpec, match="Did you mean learningRate") as raised:
        parse_job(job.stored())
    assert status["message"] == str(raised.value)
    assert not job.pods()
    job.edit(sft={"learningRte": None, "learningRate": 0.1})
    job.wait_for("Complete")


def test_a_slip_in_the_last_phases_pod_template_shows_before_the_first_starts(submit):
    job = submit("bad-template", ppo={"compute": {"podTemplate": {"spec": {"nodeSelecter": {"a": "b"}}}}})

    message = job.wait_for("Failed")["message"]

    assert "pods of ppo" in message
    assert 'unknown field "spec.template.spec.nodeSelecter"' in message
    assert not job.pods()


def test_a_missing_claim_is_waited_for_and_read_write_once_refused_for_two_nodes(submit, make_claim):
    job = submit("one-writer", storage={"claimName": "late"}, compute={"nodes": 2})
    job.until(lambda: "there is no claim late" in job.status().get("message", ""))

    make_claim("late", "ReadWriteOnce")

    assert "spec.compute.nodes is 2; several nodes need ReadWriteMany" in job.wait_for("Failed")["message"]
    assert not job.pods()
