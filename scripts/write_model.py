"""Writes a model of a few hundred KB that gives one answer to every prompt, for the tests with real servers.

Its one layer is all zeros, so a token's embedding reaches the output unchanged and alone decides the next token.
"""

import sys

import gguf
import numpy as np
from gguf import TokenType

ANSWER = "The tiny model answers."
WIDTH = 64
TEMPLATE = """\
{%- for tool in tools or [] %}<tool>{{ tool | tojson }}</tool>{% endfor -%}
{%- for message in messages -%}
<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor -%}
<|im_end|>
{% endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif -%}
"""
WORDS = ANSWER.replace(" ", " \N{LOWER ONE EIGHTH BLOCK}").split()  # SentencePiece's sign for a space.
END = "</s>"
VOCABULARY = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    END: TokenType.CONTROL,
    **{f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)},
    **dict.fromkeys(WORDS, TokenType.NORMAL),
}


def tensors() -> dict[str, np.ndarray]:
    """Each word of the answer has an axis of its own, and all other tokens share the first."""
    tokens = list(VOCABULARY)
    axes = [WORDS.index(token) + 1 if token in WORDS else 0 for token in tokens]
    output = np.zeros((len(tokens), WIDTH), np.float32)
    for axis, following in enumerate([*WORDS, END]):
        output[tokens.index(following), axis] = 10
    projections = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    return {
        "token_embd": np.eye(WIDTH, dtype=np.float32)[axes],
        "output": output,
        **{name: np.ones(WIDTH, np.float32) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")},
        **{f"blk.0.{name}": np.zeros((WIDTH, WIDTH), np.float32) for name in projections},
    }


def write(path: str) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(1 << 17)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(VOCABULARY))
    writer.add_token_types(list(VOCABULARY.values()))
    writer.add_chat_template(TEMPLATE)
    for name, values in tensors().items():
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(sys.argv[1])
