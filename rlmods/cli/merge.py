"""`rlmods merge`."""

from collections.abc import Sequence
from pathlib import Path

from rlmods.cli.arguments import Subparsers, add_command, parse_arguments
from rlmods.runs.run_directory import check_empty_directory
from rlmods.utils.atomic_files import atomic_directory
from rlmods.utils.errors import InputError


def add_parser(subparsers: Subparsers, argv: Sequence[str]) -> None:
    add_command(subparsers, "merge", run_command, "ADAPTER_OR_RUN OUTPUT")


def run_command(arguments: list[str]) -> None:
    """Merge a LoRA adapter into its base model, and write a model that transformers loads without PEFT."""
    values = parse_arguments(arguments, ["adapter", "output"], [], required_count=2)
    write_merged_model(Path(values["adapter"]), Path(values["output"]))
    print(f"The merged model is in {values['output']}")


def write_merged_model(source_dir: Path, output_dir: Path) -> None:
    """Merge the adapter in `source_dir`, or in its subdirectory `adapter` if it is a run directory."""
    adapter_dir = source_dir / "adapter" if (source_dir / "adapter").is_dir() else source_dir
    if not (adapter_dir / "adapter_config.json").is_file():
        raise InputError(f"{source_dir} contains no LoRA adapter.")
    check_empty_directory(output_dir)

    from rlmods.inference.wrapper import TransformersWrapper
    from rlmods.models.classifier import ClassifierWrapper
    from rlmods.models.model_configs import CLASSIFIER_TASKS, read_task_type
    from rlmods.models.quantization import BASE_QUANTIZATION_FILE
    from rlmods.models.trainable import merge_adapter

    wrapper_class = ClassifierWrapper if read_task_type(adapter_dir) in CLASSIFIER_TASKS else TransformersWrapper
    wrapper = wrapper_class.from_pretrained(adapter_dir, device="cpu")
    wrapper.model = merge_adapter(wrapper.model)
    with atomic_directory(output_dir.resolve()) as staging_dir:
        wrapper.save_pretrained(staging_dir)
        if (adapter_dir / BASE_QUANTIZATION_FILE).is_file():
            (adapter_dir / BASE_QUANTIZATION_FILE).copy_into(staging_dir)
        if (adapter_dir / "critic" / "adapter_config.json").is_file():
            write_merged_model(adapter_dir / "critic", staging_dir / "critic")
