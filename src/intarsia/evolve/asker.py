"""The operator that asks a language model, with all that is known about the kernel that it is to improve."""

import re

from intarsia.evolve.endpoint import Endpoint, NoReplyError
from intarsia.evolve.knowledge import Knowledge
from intarsia.evolve.targets import Target
from intarsia.evolve.task import Task
from intarsia.evolve.tree import Kernel, Tree
from intarsia.timing import Deadline
from intarsia.units import format_ms

_ROLE = (
    "You write fast, correct kernels. They are compared with float64 on hidden inputs of every "
    "sign and scale, with NaN, and with random weights. Reply with one sentence on your idea, then "
    "the whole file in one code block."
)
_MOST_SHOWN, _MOST_ATTEMPTS = 12_000, 6


class Asker:
    """Once the server fails for good, it gives None, and `failure` says why."""

    batch = 1
    repairs = True

    def __init__(self, task: Task, target: Target, tree: Tree, endpoint: Endpoint, notes: Knowledge) -> None:
        self._task, self._target, self._tree = task, target, tree
        self._endpoint, self._knowledge = endpoint, notes
        self.failure, self.replies = "", 0

    def __call__(self, parent: Kernel | None, mate: Kernel | None, deadline: Deadline) -> Kernel | None:
        prompt = self._prompt(parent, mate)
        messages = [{"role": "system", "content": _ROLE}, {"role": "user", "content": prompt}]
        try:
            reply = self._endpoint.reply(messages, deadline)
        except NoReplyError as error:
            self.failure = str(error)
            return None
        self.replies += 1
        idea, source = split_reply(reply)
        kernel = Kernel(parent.id if parent else None, idea or "the model's kernel", source)
        if not source:
            kernel.fault = "the reply has no code block that defines kernel"
        elif same := next((other for other in self._tree.kernels.values() if other.source == source), None):
            kernel.fault = f"it repeats an earlier attempt{same.fault and f', where {same.fault}'}"
        return kernel

    def _prompt(self, parent: Kernel | None, mate: Kernel | None) -> str:
        task, fault = self._task, parent.fault if parent else ""
        parts = [
            f"Compute what this model's forward computes.\n```python\n{task.reference.problem.source}```",
            self._target.instructions(task),
        ]
        situation = " ".join([fault, fault, *dict.fromkeys(node.kind for node in task.graph.nodes)])
        parts += [f"A note that may help:\n{note}" for note in self._knowledge.retrieve(situation)]
        others = [k for k in self._tree.kernels.values() if k.schedule is None and k is not parent]
        if others:
            attempts = (
                f"- {kernel.change} Outcome: {self._outcome(kernel).splitlines()[0]}"
                for kernel in others[-_MOST_ATTEMPTS:]
            )
            parts.append("Earlier attempts:\n" + "\n".join(attempts))
        shown = {"Another good kernel, to take ideas from": mate, "The current kernel": parent}
        for title, kernel in shown.items():
            if kernel:
                is_shown = 0 < len(kernel.source) <= _MOST_SHOWN
                code = f"\n```{self._target.language}\n{kernel.source}```" if is_shown else ""
                parts.append(f"{title}:{code}\nOutcome: {self._outcome(kernel)}")
        request = "Repair it." if fault else "Write a faster one." if parent else "Write the kernel."
        return "\n\n".join([*parts, request])

    def _outcome(self, kernel: Kernel) -> str:
        if kernel.fault:
            return f"rejected, since {kernel.fault}"
        costliest = self._task.by_operator(kernel.profile)[:5]
        profile = ", ".join(f"{name} {format_ms(ms)}" for name, ms in costliest)
        time = f", in {format_ms(kernel.ms)}" if kernel.ms else ""
        return f"correct{time}. Profile: {profile}" if profile else f"correct{time}"


def split_reply(reply: str) -> tuple[str, str]:
    """The first line of prose, and the last block that defines the kernel. Either may be empty."""
    reply = reply.replace("\r\n", "\n").replace("\0", "").rpartition("</think>")[2]
    blocks = re.findall(r"^[ \t]*```[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", reply, re.MULTILINE | re.DOTALL)
    is_bare = reply.lstrip().startswith(("#include", "import ", "int kernel"))
    if is_bare and not blocks:
        blocks = [reply]
    defining = [block for block in blocks if re.search(r"\bkernel\s*\(", block)]
    idea = "" if is_bare else reply.partition("```")[0].strip().partition("\n")[0][:200]
    return idea, defining[-1].rstrip() + "\n" if defining else ""
