"""The first half of pretraining: the encoder learns from the teachers, T-MAE and any acted emotions."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.windows import levelled
from sottovoce.methods.tmae import Tmae
from sottovoce.models.downloads import fetching, optional_module
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.encoders.compact import Compact
from sottovoce.pretraining.crops import CROP_FRAMES, STEP_FRAMES, Crops
from sottovoce.progress import Progress

_LAYERS = 2


class WhisperTeacher:
    """Gives one vector every 20 ms from each of the first layers of a Whisper encoder."""

    def __init__(self, name: str) -> None:
        transformers = optional_module("transformers", extra="pretrain")
        with fetching(name, "teacher"):
            self._encoder = transformers.WhisperModel.from_pretrained(name).encoder.eval()
        features = transformers.WhisperFeatureExtractor(feature_size=self._encoder.config.num_mel_bins)
        self._bank = torch.tensor(features.mel_filters, dtype=torch.float32).T

    @torch.no_grad()
    def __call__(self, samples: Tensor) -> Tensor:
        """Turn (clips, samples) into (clips, frames, layers x width). Gain changes nothing."""
        spectrum = torch.stft(samples, 400, 160, window=torch.hann_window(400), return_complex=True)
        bels = (self._bank @ spectrum[..., :-1].abs().square()).clamp(min=1e-20).log10()
        scaled = (bels - bels.amax((1, 2), keepdim=True)).clamp(min=-8) / 4 + 1.25
        # Whisper's own forward pass insists on 30 s of input, which would be mostly padding here.
        hidden = functional.gelu(self._encoder.conv2(functional.gelu(self._encoder.conv1(scaled)))).mT
        position = self._encoder.embed_positions.weight[: hidden.shape[1]]
        hidden, outputs = hidden + position, []
        for layer in self._encoder.layers[:_LAYERS]:
            result = layer(hidden, None)
            hidden = result[0] if isinstance(result, tuple) else result
            outputs.append(hidden)
        return torch.cat(outputs, dim=-1)


_FRONT_END = FrontEnd()
_STEPS = 16  # the teachers are followed on shorter windows than the model will take, which is quicker
_BATCH, _MASKED = 48, 4
_FITTED_ON = 4000  # crops
_UNLABELLED = -100
_WEIGHTS = {"steps": 1.0, "pooled": 1.5, "spectrum": 0.5, "voice": 0.1, "emotion": 0.03, "tmae": 0.3}


class Axes:
    """Principal axes, each scaled by its variance to the power of minus ``power``; 0.5 would whiten."""

    def __init__(self, rows: Tensor, count: int, power: float = 0.25) -> None:
        self.mean = rows.mean(dim=0)
        variances, axes = torch.linalg.eigh(torch.cov(rows.T.double()))
        sizes = variances.flip(0)[:count].clamp(min=variances.max() * 1e-6)
        self.matrix = (axes.flip(1)[:, :count] / sizes**power).float()
        self.matrix /= self(rows).std()

    def __call__(self, rows: Tensor) -> Tensor:
        """Return rows on these axes."""
        return (rows - self.mean) @ self.matrix


def windows_at(frames: Tensor, step: int, width: int = _FRONT_END.window_frames) -> Tensor:
    """Return the levelled window of each crop that starts this many encoder steps in."""
    first = step * STEP_FRAMES
    some = frames[:, first : first + width].float().numpy()
    return torch.from_numpy(levelled(some, _FRONT_END))


@torch.no_grad()
def embeddings_of(encoder: Compact, frames: Tensor) -> Tensor:
    """Return the embedding of the middle window of each crop."""
    return torch.cat([encoder(windows_at(some, 2)).embedding for some in frames.split(256)])


def distil(encoder: Compact, tmae: Tmae, data: Crops, *, steps: int, progress: Progress) -> None:
    """Train the encoder and T-MAE's decoder, then put the embedding on public principal axes."""
    targets_of = _Targets(data)
    trained = nn.ModuleList([encoder, tmae, targets_of]).requires_grad_(True)
    optimizer = torch.optim.AdamW(trained.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=max(steps, 30), pct_start=0.1)
    for _ in progress.track(range(steps), "Training the encoder", steps):
        rows = torch.randint(len(data.frames), (_BATCH,))
        step = int(torch.randint(CROP_FRAMES // STEP_FRAMES - _STEPS + 1, ()))
        windows = windows_at(data.frames[rows], step, _STEPS * STEP_FRAMES)
        losses = targets_of(encoder(windows).steps, windows, rows, step)
        whole = windows_at(data.frames[rows[:_MASKED]], step % 5)
        noise = torch.randn(_MASKED, tmae.noise_size(_MASKED))
        losses["tmae"] = tmae.error(whole, noise, lambda masked: encoder(masked).steps)
        optimizer.zero_grad()
        torch.stack([_WEIGHTS[name] * loss for name, loss in losses.items()]).sum().backward()
        nn.utils.clip_grad_norm_(trained.parameters(), 2.0, foreach=True)
        optimizer.step()
        schedule.step()
    trained.requires_grad_(False)
    # Half-whitened axes let a noisy head learn the strong directions first without losing the weak ones.
    _fold(Axes(embeddings_of(encoder, data.frames), WIDTH), encoder, tmae.core.memory)


class _Targets(nn.Module):
    """The targets, and a linear head for each that is thrown away afterwards."""

    def __init__(self, data: Crops) -> None:
        super().__init__()
        some = data.taught[:_FITTED_ON].float()
        at_position = some.mean(dim=0)  # takes out the teacher's position code
        spread = (some - at_position).std(dim=(0, 1))
        some = (some - at_position) / spread
        by_step, pooled = Axes(some.flatten(0, 1), 128), Axes(some[:, 6 : 6 + _STEPS].mean(dim=1), 96)
        scaled = ((part.float() - at_position) / spread for part in data.taught.split(512))
        self._taught = torch.cat([torch.cat([by_step(part), pooled(part)], dim=-1).half() for part in scaled])
        spectra = _spectrum(windows_at(data.frames[:_FITTED_ON], 6, _STEPS * STEP_FRAMES))
        self._spread = spectra.std(dim=0)
        self._spectrum_axes = Axes(spectra / self._spread, 48, 0.35)
        self._voices = Axes(data.voices, 32)(data.voices)
        emotions = sorted({clip.emotion for clip in data.clips if clip.emotion})
        numbers = [emotions.index(clip.emotion) if clip.emotion else _UNLABELLED for clip in data.clips]
        self._emotions = torch.tensor(numbers)[data.clip]
        widths = {"steps": 128, "pooled": 96, "spectrum": 48, "voice": 32, "emotion": max(len(emotions), 1)}
        self.heads = nn.ModuleDict({name: nn.Linear(WIDTH, width) for name, width in widths.items()})

    def forward(self, steps: Tensor, windows: Tensor, rows: Tensor, first: int) -> dict[str, Tensor]:
        taught, embedding = self._taught[rows, first : first + _STEPS].float(), steps.mean(dim=1)
        targets = {
            "pooled": taught[..., 128:].mean(dim=1),
            "spectrum": self._spectrum_axes(_spectrum(windows) / self._spread),
            "voice": self._voices[rows],
        }
        losses = {
            name: functional.mse_loss(self.heads[name](embedding), goal) for name, goal in targets.items()
        }
        losses["steps"] = functional.mse_loss(self.heads["steps"](steps), taught[..., :128])
        if ((emotions := self._emotions[rows]) != _UNLABELLED).any():
            losses["emotion"] = functional.cross_entropy(
                self.heads["emotion"](embedding), emotions, label_smoothing=0.1
            )
        return losses


def _spectrum(windows: Tensor) -> Tensor:
    """Each band's level, spread, peaks, troughs and rate of change, which a speech recogniser ignores."""
    bands = windows.unflatten(-1, (-1, 2)).mean(dim=-1)
    ordered = bands.sort(dim=1).values
    means = [part.mean(dim=1) for part in (bands, ordered[:, -8:], ordered[:, :8], bands.diff(dim=1).abs())]
    return torch.cat([*means, bands.std(dim=1)], dim=1)


def _fold(axes: Axes, encoder: Compact, reader: nn.Linear) -> None:
    """Make the encoder give its output on these axes, and a layer that reads it undo the change."""
    for layer, offset in ((encoder.project, axes.mean), (encoder.shortcut, 0)):
        parameters = layer.state_dict()
        weight = torch.einsum("ij,ikl->jkl", axes.matrix, parameters["weight"])
        layer.load_state_dict({"weight": weight, "bias": (parameters["bias"] - offset) @ axes.matrix})
    reader.bias.add_(reader.weight @ axes.mean)
    reader.weight.copy_(reader.weight @ torch.linalg.inv(axes.matrix).T)
