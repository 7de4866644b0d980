"""Tiny encoder-decoders, with weights large enough that their texts depend on the source."""

import string

import tokenizers
import torch
import transformers

SIZES = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 48}
ENCODER = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}


def text_model(family, **settings):
    torch.manual_seed(0)
    if family == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
        sizes |= {"initializer_factor": 3.0, "decoder_start_token_id": 0}
    else:
        sizes = (
            SIZES
            | ENCODER
            | TOKENS
            | {"init_std": 0.4, "max_position_embeddings": 64, "tie_word_embeddings": False}
        )
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": 40} | sizes | settings)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


def reader():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**sizes, image_size=32, patch_size=8, initializer_range=0.4),
        transformers.TrOCRConfig(vocab_size=40, init_std=0.4, max_position_embeddings=64, **SIZES, **TOKENS),
    )
    return transformers.VisionEncoderDecoderModel(config).eval()


def whisper():
    """With its tokenizer and its feature extractor. A window is two seconds."""
    torch.manual_seed(0)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = (
        "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps"
    )
    ids = {f"<|{name}|>": len(letters) + number for number, name in enumerate(names.split())}
    vocabulary = {letter: number for number, letter in enumerate(letters)} | ids
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], pad_token="<|endoftext|>")
    tokenizer.add_special_tokens({"additional_special_tokens": list(ids)})
    tokenizer.add_tokens([f"<|{0.02 * step:.2f}|>" for step in range(101)])
    end, start, *others, no_times = ids.values()
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {"vocab_size": len(tokenizer), "max_source_positions": 100, "max_target_positions": 40}
    config = transformers.WhisperConfig(
        **SIZES, **ENCODER, **tokens, **sizes, init_std=0.4, begin_suppress_tokens=None
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    # Times together would outweigh every letter.
    model.proj_out.weight.data[no_times + 1 :] *= 0.75
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=40,
        is_multilingual=True,
        lang_to_id={name: ids[name] for name in ("<|en|>", "<|de|>")},
        task_to_id={name: ids[f"<|{name}|>"] for name in ("translate", "transcribe")},
        no_timestamps_token_id=no_times,
        prev_sot_token_id=ids["<|startofprev|>"],
        max_initial_timestamp_index=10,
        # Other bytes are no text by themselves.
        suppress_tokens=[*range(94, len(letters)), start, *others],
        begin_suppress_tokens=[end],
    )
    return model, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=2)


def letter_tokenizer():
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokens = [*special.values(), *string.ascii_lowercase, *string.digits, " "]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, []))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)
