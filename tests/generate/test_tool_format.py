"""Calls of tools in the ways that chat templates write them."""

import json
import random

import numpy as np
import pytest
from talkers import byte_tokenizer

from intarsia.errors import InputError
from intarsia.generate.grammar import Schema, Vocabulary
from intarsia.generate.tool_format import format_of
from intarsia.generate.tool_use import Tools, ToolUse

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
EACH, END = "{% for c in m.tool_calls %}", "{% endfor %}"
WRITINGS = {
    "tags": f'{EACH}<call>\n{{"name": "{NAME}", "arguments": {ARGUMENTS}}}\n</call> {END}',
    "bare": "{% if m.tool_calls[1] %}{{ raise_exception('One only') }}{% endif %}"
    f'{EACH}{{"name": "{NAME}", "parameters": {ARGUMENTS}}}{END}',
    "list": f'[CALLS][{EACH}{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{{{{ c.id }}}}"}}'
    f"{{{{ ', ' if not loop.last }}}}{END}]",
    "marks": f"{EACH}[CALLS]{NAME}[ARGS]{ARGUMENTS}{END}",
}
DEPTH = {"type": "object", "properties": {"m": {"enum": [3, 'é"}']}}, "required": ["m"]}
SCHEMAS = {name: Schema(DEPTH | {"additionalProperties": False}).document for name in ("get", "get_all")}


def talker(writing):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<call>", "</call>"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["[CALLS]", "[ARGS]"]})
    tokenizer.chat_template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}><think></think>{{ m.content }}"
        f"{{% if m.tool_calls %}}{writing}{{% endif %}}</s> {END}"
    )

    def render(messages, **variables):
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        except Exception as error:
            raise InputError(str(error)) from error

    return tokenizer, render


def use_of(tokenizer, render, is_required):
    vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str(), len(tokenizer), tokenizer.eos_token_id)
    tools = Tools(format_of(render), SCHEMAS, is_required, True, tokenizer.get_added_vocab())
    return ToolUse(tools, vocabulary, tokenizer.decode, [tokenizer.eos_token_id])


@pytest.mark.parametrize("style", WRITINGS)
def test_what_the_template_would_write_is_allowed_and_read_back(style):
    tokenizer, render = talker(WRITINGS[style])
    wanted = [("get_all", {"m": 'é"}'}), ("get", {"m": 3})][: 1 if style == "bare" else 2]
    calls = [{"id": "call00001", "function": {"name": name, "arguments": x}} for name, x in wanted]
    lead = "" if style == "bare" else "I will <look>. "
    turn = render([{"role": "a", "content": lead, "tool_calls": calls}]).partition("</think>")[2]
    ids = tokenizer(turn.removesuffix("</s> ").rstrip() + "</s>")["input_ids"]
    use, said = use_of(tokenizer, render, False), ""
    for count, token in enumerate(ids):
        use(ids[:count], logits := np.zeros(len(tokenizer), np.float32))
        assert logits[token] == 0, tokenizer.decode(ids[: count + 1])
        said += use.text(ids[: count + 1], count == len(ids) - 1)
    assert said == lead.rstrip() and [(name, json.loads(x)) for name, x in use.calls(ids)] == wanted


@pytest.mark.parametrize("style", WRITINGS)
def test_a_model_that_picks_at_random_still_makes_valid_calls(style):
    (tokenizer, render), luck = talker(WRITINGS[style]), random.Random(0)
    use, ids = use_of(tokenizer, render, True), []
    while tokenizer.eos_token_id not in ids:
        use(ids, logits := np.zeros(len(tokenizer), np.float32))
        ids.append(luck.choice(np.flatnonzero(logits == 0).tolist()))
    assert use.text(ids, True) == "" and (calls := use.calls(ids))
    assert all(name in SCHEMAS and json.loads(x)["m"] in (3, 'é"}') for name, x in calls)


def test_json_later_in_an_answer_is_text_and_other_ways_are_refused():
    tokenizer, render = talker(WRITINGS["bare"])
    use, text = use_of(tokenizer, render, False), 'Write {"name": "get"} or {"na'
    ids = tokenizer(text)["input_ids"]
    assert "".join(use.text(ids[:n], n == len(ids)) for n in range(len(ids) + 1)) == text and not use.calls(
        ids
    )
    with pytest.raises(InputError, match="can't be read"):
        format_of(talker(f"{EACH}<call>{NAME}(place={{{{ c.function.arguments.place }}}})</call>{END}")[1])
    assert not format_of(talker("")[1]).is_rendered
