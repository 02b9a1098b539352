import pytest

from rlhf_operator.plan import transitions


@pytest.fixture(autouse=True)
def only_allowed_transitions(caplog):
    """Fails any test in which a phase makes a transition from a state that the transition does not list."""
    yield
    logged = caplog.get_records("call")
    assert [record.getMessage() for record in logged if record.name == transitions.logger.name] == []
