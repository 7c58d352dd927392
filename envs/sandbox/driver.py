"""Runs inside the sandbox: applies the resource limits, then executes each request from the trainer.

Imports add to every sandbox's startup time, so requests use `marshal`, and `traceback` is imported lazily.
"""

import marshal
import os
import resource
import site
import sys
from ast import Expr, Expression, parse
from builtins import compile, eval, exec  # Bound now, since the executed code may replace them.


def main() -> None:
    settings = marshal.loads(bytes.fromhex(sys.argv[1]))
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with open("/proc/self/oom_score_adj", "w") as file:  # noqa: PTH123
        file.write("1000")  # If memory runs out, this process is killed before the trainer.
    if user := settings["user"]:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    for name, limit in settings["limits"].items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    sys.path += ["", *settings["packages"]]
    site.setquit()
    sys.modules["__main__"] = type(sys)("__main__")  # No import reaches this module any more.
    namespace = vars(sys.modules["__main__"])
    pid = os.getpid()
    output_fd = os.dup(1)
    while requests.peek(1):
        code, prints_exception, marker = marshal.load(requests)
        succeeded = execute_code(code, namespace, prints_exception)
        if os.getpid() != pid:  # The code has forked.
            os._exit(0)
        os.write(output_fd, b"%b%d" % (marker, succeeded))


def execute_code(code: str, namespace: dict[str, object], prints_exception: bool) -> bool:
    """Return whether `code` ran without an exception. As in a notebook, a final expression's value is printed."""
    try:
        tree = parse(code, "<code>")
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], Expr) else None
        exec(compile(tree, "<code>", "exec"), namespace)
        if isinstance(last, Expr):
            sys.displayhook(eval(compile(Expression(last.value), "<code>", "eval"), namespace))
    except BaseException as error:
        if prints_exception:
            print_exception(error)
        return False
    return True


def print_exception(error: BaseException) -> None:
    import traceback

    line_numbers = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<code>"]
    location = f"Line {line_numbers[-1]}: " if line_numbers else ""
    print(location + "".join(traceback.format_exception_only(error)), end="", file=sys.__stderr__)


if __name__ == "__main__":
    main()
