"""The config and the processor that lie beside an ONNX file which was exported from transformers."""

from pathlib import Path
from typing import Any

from intarsia.graph.signature import Signature
from intarsia.hf.models import from_pretrained
from intarsia.hf.processor import Processor, load_parts, modality_of


def processor_beside(path: Path, model: Any) -> Processor | None:
    """None unless it gives all of the file's inputs. The model then gets its config, for the labels."""
    folder = path.parent.parent if path.parent.name == "onnx" else path.parent
    names = Signature.of(model).positional_names
    has_tokenizer = (folder / "tokenizer_config.json").is_file()
    has_encoder = has_tokenizer if "input_ids" in names else (folder / "preprocessor_config.json").is_file()
    if not (has_encoder and (folder / "config.json").is_file()):
        return None
    config = from_pretrained("AutoConfig", folder)
    main = "input_ids" if "input_ids" in names else names[0]
    original = type((config.architectures or ["Model"])[0], (), {"config": config, "main_input_name": main})()
    if (modality := modality_of(original)) == "tensors":
        return None
    processor = Processor.for_model(original, *load_parts(str(folder), modality, has_tokenizer))
    if not processor.encode([processor.trial_item]).keys() >= set(names):
        return None
    model.exported_config_json = config.to_json_string(use_diff=False)
    return processor
