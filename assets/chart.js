// Runs inside a Gradio HTML component, which provides `element`, `props` and `watch`.
// The plot lives beside the template's own node, so that Gradio's re-rendering leaves it alone.
const plot = document.createElement("div");
plot.className = "plot";
element.after(plot);

function draw() {
  const figure = props.value && JSON.parse(JSON.stringify(props.value));
  plot.hidden = !figure;
  if (!figure || !plot.parentElement.offsetWidth) return; // on a hidden tab; the observer calls again
  if (!window.Plotly) return void setTimeout(draw, 100);
  const style = getComputedStyle(plot);
  figure.layout.font = { color: style.color, family: style.fontFamily };
  figure.layout.modebar = { bgcolor: "transparent", color: "rgba(128,128,128,0.6)", activecolor: style.color };
  figure.layout.width = plot.parentElement.offsetWidth;
  Plotly.react(plot, figure.data, figure.layout, {
    displaylogo: false,
    showSendToCloud: false,
    modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
  });
}

watch("value", draw);
new MutationObserver(draw).observe(document.body, { attributeFilter: ["class"] }); // light or dark
new ResizeObserver(() => requestAnimationFrame(draw)).observe(plot.parentElement);
