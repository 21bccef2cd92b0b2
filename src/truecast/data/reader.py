"""How one model wants its files read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from PIL import Image

from truecast.data.classes import fit_classes, read_classes
from truecast.data.images import Frame, convert_to_8_bits, preprocess, preprocessing_for
from truecast.data.processors import Processor
from truecast.data.tokens import Encoder, Tokenizer
from truecast.errors import UsageError
from truecast.settings import Pixels, Reading
from truecast.spec import Array, InputSpec, OutputSpec, Preprocessing


@dataclass(frozen=True)
class Reader:
    preprocessing: Preprocessing | None = None
    processor: Processor | None = None
    """A hub model's own code for images, where no `Preprocessing` does the same."""
    tokenizer: Tokenizer | None = None
    sound: Processor | None = None
    classes: Sequence[str] = ()
    """In the order of the logits."""
    is_range_assumed: bool = False
    """`preprocessing` has the default range of 0..1, which neither a source nor a flag stated."""
    range_conflicts: Mapping[str, str] = field(default_factory=dict)
    """By input name, the error for reading an image, if the example contradicts the range."""

    @property
    def guesses_pixels(self) -> bool:
        return self.is_range_assumed or not (self.preprocessing or self.processor)

    def fitted(self, specs: Sequence[InputSpec], flags: Reading) -> Reader:
        """To these inputs, with what the flags change."""
        reader = replace(self, classes=read_classes(flags.classes)) if flags.classes else self
        if flags.tokenizer and not self.tokenizer:
            reader = replace(reader, tokenizer=Tokenizer.named(flags.tokenizer))
        frame = next(filter(None, map(Frame.of, specs)), None)
        if given := flags.given_of(Pixels):
            if not frame:
                raise UsageError(f"{given[0]} is for images, but no input has an image's shape")
            reader = replace(reader, processor=None)
        if frame and (given or self.preprocessing):
            is_range_stated = bool(flags.scale or flags.mean or flags.std or frame.in_bytes)
            return replace(
                reader,
                preprocessing=preprocessing_for(frame, self.preprocessing, flags),
                is_range_assumed=reader.guesses_pixels and not is_range_stated,
                range_conflicts={} if is_range_stated else self.range_conflicts,
            )
        return replace(reader, preprocessing=None)

    def fit_classes(self, outputs: Sequence[Array | OutputSpec], flags: Reading) -> Reader:
        """Return a reader whose classes match the logits among `outputs`."""
        are_logits = getattr(flags, "judge_as", None) in ("logits", "probabilities", "multilabel")
        return replace(self, classes=fit_classes(self.classes, outputs, flags.classes, are_logits))

    def image(self, image: Image.Image, spec: InputSpec, longest: float | None = None) -> Array:
        """Where the sides are free it keeps its size, or with `longest` is made to fit."""
        if not (frame := Frame.of(spec)):
            raise UsageError(
                f"the input {spec.name!r} cannot take an image, which needs the shape "
                "[batch, 1 or 3, height, width] or [batch, height, width, 1 or 3]"
            )
        if conflict := self.range_conflicts.get(spec.name):
            raise UsageError(conflict)
        if self.processor:
            return self.processor.image(image)
        how = preprocessing_for(frame, self.preprocessing, Pixels())
        if not how.size and longest:
            how = how.model_copy(update={"size": frame.nearest(image, longest)})
        pixels = preprocess(convert_to_8_bits(image) if frame.in_bytes else image, how)
        return pixels.round().astype(spec.dtype) if frame.in_bytes else pixels

    def encoder(self, specs: Sequence[InputSpec]) -> Encoder:
        if not self.tokenizer:
            raise UsageError("text needs a tokenizer, and the model brings none: pass --tokenizer")
        return Encoder(self.tokenizer, specs)
