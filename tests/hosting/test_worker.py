import socket
import sys

import pytest

from tokenline.hosting import worker


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the option")
def test_a_connection_whose_client_reads_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(worker, "STALLED_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        worker._drop_stalled_readers(listener)
        with socket.create_connection(listener.getsockname()), listener.accept()[0] as accepted:
            accepted.settimeout(60)
            # With an errno it is the kernel's verdict, and not the limit above.
            with pytest.raises(TimeoutError, match="Errno"):
                accepted.sendall(bytes(64 << 20))
