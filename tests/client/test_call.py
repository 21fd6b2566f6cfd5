import pytest

from tests.client.test_reader import START, delta, done, wire
from tokenline import TokenlineError, TransportError
from tokenline.client.call import StreamCall
from tokenline.client.reader import http_error
from tokenline.client.url import base_url
from tokenline.errors import UnavailableError


def started(retries=3):
    call = StreamCall("Hi", {"resumable": True}, retries)
    list(call.reader.feed(wire(START)))
    return call


def test_waits_grow_and_then_the_call_gives_up():
    call = started()
    assert [call.seconds_until_retry(None) for _ in range(3)] == [0, 0.1, 0.2]
    with pytest.raises(TransportError, match="cut after 1 events"):
        call.seconds_until_retry(None)


def test_any_whole_line_renews_the_retries():
    call = started(retries=1)
    for _ in range(5):
        assert call.seconds_until_retry(None) == 0
        list(call.reader.feed(wire({"type": "ping"})))


def test_a_gateways_failure_is_retried_but_a_refusal_is_not():
    call = started()
    assert call.seconds_until_retry(http_error(502, b"Bad Gateway")) == 0
    with pytest.raises(TokenlineError, match="401"):
        call.seconds_until_retry(http_error(401, b"Who?"))


def test_an_error_event_is_final_whatever_its_kind():
    call = started()
    event = {"type": "error", "seq": 1, "error": UnavailableError("stopping").body()}
    with pytest.raises(UnavailableError) as raised:
        list(call.reader.feed(wire(event)))
    with pytest.raises(UnavailableError):
        call.seconds_until_retry(raised.value)


def test_a_cut_after_the_done_event_loses_nothing():
    call = started()
    list(call.reader.feed(wire(delta(1, 0, "a"), done(2))))
    assert call.seconds_until_retry(TransportError("reset")) is None
    assert call.cancel_request() is None


@pytest.mark.parametrize("written", ["http://box:3000", "box:3000", " http://box:3000/v1/ "])
def test_an_endpoint_may_lack_its_scheme_or_end_in_v1(written):
    assert base_url(written) == "http://box:3000"


@pytest.mark.parametrize("written", ["", "ftp://box", "box:port", "http://[", "box:99999", "a\nb"])
def test_what_is_no_endpoint_is_named(written):
    with pytest.raises(ValueError, match="is not like"):
        base_url(written)
