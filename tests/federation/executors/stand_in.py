"""A worker that starts at once, as it has the real pipes and no torch. Its answer is its process.

A task's payload may name deeds, of which each try does the next.
"""

import os
import sys
import time
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

from fednas.errors import ClientError
from fednas.federation.executors import child

PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"
Message = namedtuple("Message", "header payload", module="fednas.site.messages")


def answer(_, message):
    print("a learner may print")
    left = [deed for deed in map(Path, message.payload.decode().splitlines()) if not deed.exists()]
    for deed in left[:1]:
        deed.write_text(str(os.getpid()))
        if deed.name.startswith("fill"):
            return ClientError.caused_by(MemoryError(), "1", 1)
        if deed.name == "hang":
            time.sleep(600)
        os._exit(9)
    return Message(message.header, str(os.getpid()).encode())


def serve():
    sys.modules["torch"] = SimpleNamespace(device=str)
    sys.modules[Message.__module__] = SimpleNamespace(Message=Message)
    sys.modules["fednas.federation.executors.base"] = SimpleNamespace(
        answer_or_error=answer, worker_from=lambda *_: None
    )
    child.serve()
