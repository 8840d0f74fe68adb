"""Chat templates for the formats that a recipe may name."""

from __future__ import annotations

from typing import NamedTuple


class ChatFormat(NamedTuple):
    template: str
    stops: tuple[str, ...] = ()  # what ends a turn, besides the tokenizer's own end token
    tokens: tuple[str, ...] = ()  # others that a model of this format has whole


def _template(start: str, turn: str, reply: str) -> str:
    """From Jinja expressions: for the start, for each message `m`, and to ask for a reply."""
    return (
        f"{{{{- {start} -}}}}\n{{%- for m in messages -%}}\n{{{{- {turn} -}}}}\n{{%- endfor -%}}\n"
        f"{{%- if add_generation_prompt -%}}\n{{{{- {reply} -}}}}\n{{%- endif -%}}"
    )


_BOS, _EOS = "(bos_token or '')", "(eos_token or '')"
_HAS_SYSTEM = "messages[0].role == 'system'"

FORMATS = {
    "alpaca": ChatFormat(
        _template(
            _BOS,
            r"m.content ~ '\n\n' if m.role == 'system' else"
            rf" '### Response:\n' ~ m.content ~ {_EOS} ~ '\n\n' if m.role == 'assistant' else"
            r" '### Instruction:\n' ~ m.content ~ '\n\n'",
            r"'### Response:\n'",
        )
    ),
    "chatml": ChatFormat(
        _template(
            "''",
            r"'<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n'",
            r"'<|im_start|>assistant\n'",
        ),
        ("<|im_end|>",),
        ("<|im_start|>",),
    ),
    "exaone": ChatFormat(
        _template(
            rf"'' if {_HAS_SYSTEM} else '[|system|][|endofturn|]\n'",
            r"'[|' ~ m.role ~ '|]' ~ m.content ~ ('' if m.role == 'user' else '[|endofturn|]') ~ '\n'",
            "'[|assistant|]'",
        ),
        ("[|endofturn|]",),
    ),
    "llama3": ChatFormat(
        _template(
            _BOS,
            r"'<|start_header_id|>' ~ m.role ~ '<|end_header_id|>\n\n' ~ (m.content | trim)"
            " ~ '<|eot_id|>'",
            r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
        ),
        ("<|eot_id|>",),
        ("<|start_header_id|>", "<|end_header_id|>"),
    ),
    # A system prompt opens the first instruction.
    "mistral": ChatFormat(
        _template(
            _BOS,
            r"' [INST] ' ~ m.content ~ '\n\n' if m.role == 'system' else"
            f" ' ' ~ m.content ~ {_EOS} if m.role == 'assistant' else"
            " ('' if loop.previtem and loop.previtem.role == 'system' else ' [INST] ')"
            " ~ m.content ~ ' [/INST]'",
            "''",
        )
    ),
}
