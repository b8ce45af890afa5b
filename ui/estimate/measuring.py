"""Runs a few real updates, and shows their memory and speed beside the estimate."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gradio as gr
from trickletune.engine.tasks import TaskKilled, stream_task
from trickletune.engine.workers.tasks import Measurement, measure
from trickletune.ui import markup
from trickletune.ui.form import Form, Values


class Measuring:
    """The Estimate tab's section "Measure it on this computer"."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._work = object()
        """A token for the measurement in progress, which ends when the token is replaced."""
        with gr.Accordion("Measure it on this computer", open=False):
            gr.HTML(markup.hint("Downloads the model and tries a few real updates. Later estimates learn from them."))
            with gr.Row():
                self._start, self._cancel = gr.Button("Measure it"), gr.Button("Stop measuring", visible=False)
            self._result = gr.HTML(elem_id="measured")

    def connect(self) -> Any:
        """Connect the handlers, and return the event after which the estimate may be more accurate."""
        self._cancel.click(self._stop, queue=False)
        shown = [self._result, self._start, self._cancel]
        return self._start.click(self._measure, self._form.inputs, shown, show_progress="hidden").then

    def _stop(self) -> None:
        self._work = object()

    def _measure(self, values: Values) -> Iterator[tuple[str, gr.Button, gr.Button]]:
        """Stream the measurement's progress and then its result, with the state of the two buttons."""
        work = self._work = object()
        report = Measurement()
        try:
            settings = self._form.settings(values)
            with contextlib.closing(stream_task(measure, settings)) as stream:
                for published in stream:
                    if self._work is not work:
                        break
                    report = published or report
                    doing = markup.verdict("info", f"{report.message}...")
                    doing += markup.progress_bar(report.done, report.total)
                    yield doing, gr.Button(visible=False), gr.Button(visible=True)
            result = measured_html(report) if self._work is work else ""
        except TaskKilled:  # as when the system ends the largest process
            result = measured_html(report)
        except Exception as error:
            result = markup.failure(error)
        yield result, gr.Button(visible=True), gr.Button(visible=False)


def measured_html(report: Measurement) -> str:
    """Return the verdict, and a table of the measured figures beside the estimated ones."""
    peaks, estimated = report.peaks, report.estimated_gib
    rows = [(f"Memory: {stage}", f"{peak:.2f} GiB", "") for stage, peak in peaks.items()]
    if speed := report.tokens_per_s:
        expected = report.estimated_tokens_per_s
        rows.append(("Memory: the peak", f"{max(peaks.values()):.2f} GiB", f"{estimated:.2f} GiB"))
        rows.append(("Tokens a second", f"{speed:,.1f}", f"{expected:,.1f}" if expected else "unknown"))
        verdict = markup.verdict("good", f"It fits, at {speed:,.1f} tokens a second.")
    else:
        what = "The memory ran out" if report.out_of_memory else "The worker ended, perhaps for lack of memory,"
        remedy = "Nothing is lost. Close other programs, or set a lower memory limit, and measure again."
        verdict = markup.verdict("bad", f"{what} at the {report.stage} stage.", [remedy])
    return verdict + (markup.table(("", "Measured", "Estimated"), rows) if rows else "")
