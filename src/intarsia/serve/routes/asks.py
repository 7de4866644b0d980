"""OpenAI's requests for completions, and the sequences that they ask of a language model."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from intarsia.errors import InputError
from intarsia.generate.options import Options
from intarsia.generate.tool_format import Call
from intarsia.http.refusals import Refusal, invalid
from intarsia.serve.generator import Ask, Generator
from intarsia.serve.lanes import CHARACTERS_A_TOKEN
from intarsia.serve.readers import Content
from intarsia.serve.routes.fields import Fields, Listed

if TYPE_CHECKING:
    from intarsia.generate.grammar import Schema
    from intarsia.generate.tool_use import Tools

MOST_CHOICES = 128
_MOST_BIASES, _MOST_SCORES = 2**13, 2**21
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_NO_ARGUMENTS = {"type": "object", "properties": {}}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _few(biases: Any) -> Any:
    if isinstance(biases, dict) and len(biases) > _MOST_BIASES:
        raise ValueError(f"should have at most {_MOST_BIASES:,} tokens")
    return biases


def _joined_parts(content: Any) -> Any:
    """Nothing that a part names is ever fetched."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, dict) else None
            raise ValueError(
                f"has a part of the type {kind!r:.40}, and this model reads only parts with `text`"
            )
    return "\n".join(part["text"] for part in content)


class _StreamOptions(Fields):
    neutral = {"include_obfuscation": (False,)}  # noqa: RUF012
    include_usage: bool = False


class _NamedSchema(Fields):
    document: dict[str, Any] = Field(alias="schema", default={})
    name: str = ""
    description: str = ""
    strict: bool = False


class _Format(Fields):
    """huggingface_hub's client gives its schema as `value`, and llama-server's give it as `schema`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    value: dict[str, Any] | None = None
    document: dict[str, Any] | None = Field(alias="schema", default=None)


class Sampled(Fields):
    """What both routes take. `top_k`, `min_p` and `repetition_penalty` are as in vLLM."""

    model: str | None = None
    max_tokens: PositiveInt | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few)] = Field(
        default={}
    )
    seed: int | None = None
    stop: Annotated[Listed[_Stop], Field(max_length=16), BeforeValidator(_listed)] = Field(default=[])
    response_format: _Format | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    # These name the caller, and ask for nothing.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""


class Completion(Sampled):
    neutral = {"best_of": (1,), "suffix": ("",)}  # noqa: RUF012
    prompt: Any
    echo: bool = False
    logprobs: Annotated[NonNegativeInt, Field(le=20)] | None = None


class _Called(Fields):
    neutral = {"description": ()}  # noqa: RUF012
    name: str
    arguments: Any
    # The official client sends back what it has added to an answer.
    parsed_arguments: Any = None


class _Call(Fields):
    function: _Called
    id: str = ""
    type: Literal["function"] = "function"
    index: int = 0


class _Message(Fields):
    neutral = {"annotations": ([],), "refusal": (), "audio": (), "function_call": ()}  # noqa: RUF012
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined_parts)] = None
    name: str | None = None
    tool_calls: Listed[_Call] = Field(default=[])
    tool_call_id: str | None = None
    parsed: Any = None


class _Function(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Fields):
    type: Literal["function"]
    function: _Function


class _Variables(Fields):
    enable_thinking: bool | None = None


class ChatCompletion(Sampled):
    neutral = {  # noqa: RUF012
        **{
            "store": (False,),
            "modalities": (["text"],),
            "service_tier": ("auto", "default"),
            "metadata": ({},),
        },
        **dict.fromkeys(("audio", "functions", "function_call", "prediction", "moderation"), ()),
        **dict.fromkeys(("reasoning_effort", "verbosity", "web_search_options", "tool_prompt"), ()),
    }
    messages: Annotated[Listed[_Message], Field(min_length=1, max_length=2**14)]
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: Annotated[NonNegativeInt, Field(le=20)] = 0
    tools: Annotated[Listed[_Tool], Field(max_length=128)] = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: _Variables | None = None


def asks_of_completion(generator: Generator, request: Completion, prompts: Sequence[Content]) -> list[Ask]:
    if request.echo and request.logprobs is not None:
        raise invalid("echo", "A prompt's own tokens aren't scored. Give `echo` or `logprobs`, and not both.")
    asks, vocabulary = [], generator.chat.engine.decoder.vocabulary
    for prompt in prompts:
        if isinstance(prompt, str):
            _refuse_long(generator, "prompt", prompt)
            prompt = generator.chat.prompt_of_text(prompt)
        assert isinstance(prompt, list)
        if not prompt or not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise invalid("prompt", f"A prompt needs at least one token, each from 0 to {vocabulary - 1:,}.")
        room = _room_after(generator, "prompt", prompt, request.max_tokens)
        ask = _ask(generator, request, prompt, request.max_tokens or min(16, room), request.logprobs)
        asks += _choices(replace(ask, options=replace(ask.options, continues=True)), request.n)
    return _within_scores(asks)


def asks_of_chat(generator: Generator, request: ChatCompletion, body: dict[str, Any]) -> list[Ask]:
    """The template gets the tools as the `body` has them."""
    if not generator.chat.has_template:
        raise invalid("model", f"{generator.name} has no chat template. Use /v1/completions.", "wrong_model")
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true.")
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise invalid("max_tokens", "`max_tokens` and `max_completion_tokens` differ. Give one of them.")
    tools = _tools(generator, request)
    variables = (
        request.chat_template_kwargs.model_dump(exclude_none=True) if request.chat_template_kwargs else {}
    )
    if variables.get("enable_thinking") and "enable_thinking" not in str(
        generator.chat.tokenizer.chat_template
    ):
        raise invalid("chat_template_kwargs", "This model's chat template has no `enable_thinking`.")
    variables |= {"tools": body["tools"]} if tools else {}
    messages = [_for_template(generator, number, message) for number, message in enumerate(request.messages)]
    _refuse_long(generator, "messages", generator.chat.text_of_messages(messages, **variables))
    prompt = generator.chat.prompt_of_messages(messages, **variables)
    most_tokens = request.max_completion_tokens or request.max_tokens
    room = _room_after(generator, "messages", prompt, most_tokens)
    ask = _ask(
        generator, request, prompt, most_tokens or room, request.top_logprobs if request.logprobs else None
    )
    if tools and ask.options.schema:
        raise invalid("response_format", "An answer can't have both `tools` and a schema. Give one of them.")
    return _within_scores(_choices(replace(ask, tools=tools), request.n))


def _ask(
    generator: Generator, request: Sampled, prompt: list[int], most: int, alternatives: int | None
) -> Ask:
    if request.stream_options and not request.stream:
        raise invalid("stream_options", "`stream_options` needs `stream` to be true.")
    given = request.model_dump(include={"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})
    settings = generator.defaults | {name: value for name, value in given.items() if value is not None}
    settings["top_k"] = max(settings["top_k"], 0)
    # A special token has no text in which to find it.
    settings["stop_strings"] = [stop for stop in request.stop if stop in generator.chat.added] or None
    vocabulary = generator.chat.engine.decoder.vocabulary
    if wrong := [
        key
        for key in request.logit_bias
        if not (key[:9].isdecimal() and key == key[:9] and int(key) < vocabulary)
    ]:
        raise invalid(
            "logit_bias", f"`logit_bias` has {wrong[0]!r:.40}, which is no token id below {vocabulary:,}."
        )
    schema = _schema(request.response_format)
    # These are slow to make, and the model's thread must not wait for that.
    if schema:
        generator.chat.vocabulary.matcher(schema.grammar)
    if alternatives is not None:
        generator.bytes_of(vocabulary - 1)
    bias = {int(key): value for key, value in request.logit_bias.items()}
    options = Options(most, settings, request.seed, schema)
    return Ask(
        prompt, options, request.stop, alternatives, bias, request.presence_penalty, request.frequency_penalty
    )


def _choices(ask: Ask, count: int) -> list[Ask]:
    """The first is what the seed gives alone."""
    if (seed := ask.options.seed) is None:
        return [ask] * count
    return [replace(ask, options=replace(ask.options, seed=seed + (n << 65))) for n in range(count)]


def _within_scores(asks: list[Ask]) -> list[Ask]:
    count = sum(x.options.most_tokens * (x.alternatives + 1) for x in asks if x.alternatives is not None)
    if count > _MOST_SCORES:
        message = f"The answer could hold {count:,} `logprobs`, and the limit is {_MOST_SCORES:,}."
        raise invalid("logprobs", f"{message} Lower `max_tokens`.")
    return asks


def _refuse_long(generator: Generator, field: str, text: str) -> None:
    """As soon as its start is too long, since all of it could take seconds to tokenize."""
    size = 8 * generator.limit
    while size < len(text):
        # The tokens at the cut may differ from the whole text's.
        if (
            size > CHARACTERS_A_TOKEN * generator.limit
            or len(generator.chat.prompt_of_text(text[:size])) > generator.limit + 64
        ):
            raise _too_long(generator, field, f"The prompt has {len(text):,} characters. Shorten it.")
        size *= 4


def _room_after(generator: Generator, field: str, prompt: Sequence[int], wanted: int | None) -> int:
    if (room := generator.limit - len(prompt)) < (wanted or 1):
        fix = "Shorten it, or lower `max_tokens`." if room > 0 else "Shorten it."
        raise _too_long(
            generator, field, f"The prompt has {len(prompt)}, and its answer {wanted or 1}. {fix}"
        )
    return room


def _too_long(generator: Generator, field: str, detail: str) -> Refusal:
    # Clients look for these words.
    message = f"The model's maximum context length is {generator.limit} tokens. {detail}"
    return invalid(field, message, "context_length_exceeded")


def _schema(form: _Format | None) -> "Schema | None":
    if form is None or (form.type == "text" and form.model_fields_set == {"type"}):
        return None
    from intarsia.generate.grammar import Schema

    given = [
        x
        for x in (form.json_schema and form.json_schema.document, form.value, form.document)
        if x is not None
    ]
    if form.type == "text" or len(given) > 1 or (form.type == "json_schema" and not given):
        raise invalid(
            "response_format", "Give the type `json_schema`, and one schema as `json_schema.schema`."
        )
    try:
        return Schema(given[0] if given else {"type": "object"})
    except InputError as error:
        raise invalid("response_format", str(error)) from None


def _tools(generator: Generator, request: ChatCompletion) -> "Tools | None":
    functions, choice = {tool.function.name: tool.function for tool in request.tools}, request.tool_choice
    if len(functions) < len(request.tools):
        raise invalid("tools", "Two tools have the same name.")
    if choice == "none" or (choice == "auto" and not functions):
        return None
    named = [name for name in functions if choice == {"type": "function", "function": {"name": name}}]
    if not named and not (functions and choice in ("auto", "required")):
        message = "`tool_choice` must be none, auto or required, or name a function, which `tools` must have."
        raise invalid("tool_choice", message)
    from intarsia.generate.tool_use import Tools

    try:
        schemas = {name: _arguments_of(functions[name]) for name in named or functions}
        form = generator.tool_format
    except InputError as error:
        raise invalid("tools", str(error)) from None
    is_parallel = request.parallel_tool_calls and not named
    tools = Tools(form, schemas, choice != "auto", is_parallel, generator.chat.added)
    generator.chat.vocabulary.matcher(tools.grammar("" if tools.is_required else form.trigger))
    return tools


def _arguments_of(function: _Function) -> Any:
    """Only a `strict` tool is promised its schema. Another gets any object, if that can't be enforced."""
    from intarsia.generate.grammar import Schema

    document = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
    if "properties" in document and document.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref")):
        document = {"additionalProperties": False} | document
    try:
        return Schema(document, f"The schema of {function.name}").document
    except InputError:
        if function.strict:
            raise
        return Schema({"type": "object"}).document


def _for_template(generator: Generator, number: int, message: _Message) -> dict[str, Any]:
    if message.content is None and not message.tool_calls:
        raise invalid(f"messages[{number}].content", f"Message {number} has no `content`.")
    role = "system" if message.role == "developer" else message.role
    written = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    written |= {"role": role, "content": message.content or ""}
    if not message.tool_calls:
        return written
    try:
        given = [call.function.arguments or "{}" for call in message.tool_calls]
        arguments = [orjson.loads(x) if isinstance(x, str) else x for x in given]
    except ValueError:
        place = f"messages[{number}].tool_calls"
        raise invalid(place, f"The arguments of a call in message {number} are not JSON.") from None
    calls = list(zip(message.tool_calls, arguments, strict=True))
    if not (form := generator.tool_format).is_rendered:
        text = form.text_of(
            [Call(call.function.name, json.dumps(x, ensure_ascii=False)) for call, x in calls]
        )
        return written | {"content": f"{written['content']}\n{text}".lstrip()}
    written["tool_calls"] = [
        {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": x}}
        for call, x in calls
    ]
    return written
