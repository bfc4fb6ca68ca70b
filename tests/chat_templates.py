"""Reduced versions of common chat templates. Each keeps the behavior that can cause a wrong token mask."""

# ruff: noqa: E501
from tests.tiny import build_tiny_tokenizer

# A dated system header, trimmed content, and tool results as JSON under another role.
LLAMA3 = """{{ bos_token }}{% set system = messages[0].content | trim if messages[0].role == 'system' else '' -%}
<|head|>system<|body|>{{ '\\n\\n' }}Today: {{ strftime_now('%d %b %Y') }}{{ '\\n\\n' + system }}<|end|>
{%- for m in messages if m.role != 'system' -%}
<|head|>{{ 'ipython' if m.role == 'tool' else m.role }}<|body|>{{ '\\n\\n' }}
{%- if m.tool_calls %}{{ m.tool_calls | tojson }}
{%- elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<|end|>
{%- endfor %}{% if add_generation_prompt %}<|head|>assistant<|body|>{{ '\\n\\n' }}{% endif %}"""

# Earlier reasoning is dropped, and the last reply gets a reasoning block even if it has none.
QWEN3 = """{%- for m in messages -%}
<|head|>{{ ('user' if m.role == 'tool' else m.role) + '\\n' }}
{%- if m.role == 'assistant' -%}
{%- set thought = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' -%}
{%- if loop.last %}{{ '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' }}{% endif -%}
{{ m.content.split('</think>')[-1].lstrip('\\n') }}
{%- elif m.role == 'tool' %}{{ '<tool_response>\\n' + m.content + '\\n</tool_response>' }}
{%- else %}{{ m.content }}{% endif %}<|end|>{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}<|head|>assistant{{ '\\n' }}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"""

_ROLE_ALTERNATION_CHECK = """{%- if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role not in ('user', 'assistant') -%}
{{ raise_exception('Conversation roles must alternate user/assistant') }}{% endif -%}"""
_SYSTEM_MESSAGE_PREAMBLE = """{{ bos_token }}{%- set has = messages[0].role == 'system' -%}
{%- set system = messages[0].content + '\\n\\n' if has else '' -%}
{%- set turns = messages[1:] if has else messages -%}{%- for m in turns -%}"""

# The system message moves into the first user turn.
GEMMA = (
    _SYSTEM_MESSAGE_PREAMBLE
    + _ROLE_ALTERNATION_CHECK
    + """<|head|>{{ ('model' if m.role == 'assistant' else 'user') + '\\n' }}
{{- (system if loop.first else '') + m.content | trim }}<|end|>{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}<|head|>model{{ '\\n' }}{% endif %}"""
)

# The system message moves into the last user turn, and a reply's first token includes a leading space.
MISTRAL = (
    _SYSTEM_MESSAGE_PREAMBLE
    + _ROLE_ALTERNATION_CHECK
    + """{%- if m.role == 'user' %}[INST] {{ (system if loop.revindex <= 2 else '') + m.content }}[/INST]
{%- else %}{{ ' ' + m.content | trim }}<|end|>{% endif %}{% endfor %}"""
)

# Channels, a system message rendered under the developer role, and a different final end-of-turn token.
GPT_OSS = """<|head|>system<|body|>You are a model.<|end|>
{%- for m in messages -%}<|head|>{{ 'developer' if m.role == 'system' else m.role }}
{%- if m.role == 'assistant' -%}
{%- if m.thinking and loop.last %}<|channel|>analysis<|body|>{{ m.thinking }}<|end|><|head|>assistant{% endif
-%} <|channel|>final{% endif %}<|body|>{{ m.content }}
{{- '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}
{%- endfor %}{% if add_generation_prompt %}<|head|>assistant{% endif %}"""

# Reasoning is always dropped, and the generation prompt opens the reasoning block.
R1 = """{{ bos_token }}{%- for m in messages -%}<|head|>{{ m.role }}<|body|>
{%- if m.role == 'assistant' %}{{ m.content.split('</think>')[-1] }}<|end|>{% else %}{{ m.content }}{% endif -%}
{%- endfor %}{% if add_generation_prompt %}<|head|>assistant<|body|>{{ '<think>\\n' }}{% endif %}"""

# Delimiters of several tokens. With thinking off, only the generation prompt has an empty reasoning block.
GEMMA4 = """{{ bos_token }}{% if enable_thinking %}<|head|>think<|end|>{% endif %}
{%- for m in messages -%}<|head|>{{ m.role + '\\n' }}
{%- if m.reasoning and loop.last %}{{ '<|channel>thought\\n' + m.reasoning + '\\n<channel|>' }}{% endif -%}
{{ m.content.split('<channel|>')[-1] | trim }}
{%- for call in m.tool_calls or [] %}{% for key, value in call.arguments | dictsort %}{{ key }}:{{ value }},
{%- endfor %}{% endfor %}<|end|>{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}<|head|>assistant{{ '\\n' }}
{%- if not enable_thinking %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}{% endif %}"""

# The system message is rendered only if the last message has the user role.
MISTRAL_V3 = MISTRAL.replace("loop.revindex <= 2", "loop.last")

TEMPLATES = {"llama3": LLAMA3, "qwen3": QWEN3, "gemma": GEMMA, "mistral": MISTRAL, "gpt_oss": GPT_OSS}


def build_chat_tokenizer(template):
    tokenizer = build_tiny_tokenizer(template)
    tokenizer.add_tokens(["<|head|>", "<|body|>", "<|channel|>", "<|return|>", "[INST]", "[/INST]"], True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer
