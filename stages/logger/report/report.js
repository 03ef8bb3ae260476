const add = (to, tag, kind, text) =>
  to.appendChild(Object.assign(document.createElement(tag), {className: kind, textContent: text}));
const whole = number => number.toLocaleString('en');
const clear = () => document.querySelectorAll('.cursor,.tip').forEach(each => each.remove());
for (const plot of document.querySelectorAll('.plot')) {
  const first = +plot.dataset.first, extent = plot.dataset.last - first;
  const lines = [...plot.parentNode.querySelectorAll('.key')].map(key => ({key, points:
    key.dataset.values.split(';').map(text => {
      const [steps, mean, low, high] = text.split('|'), [from, to] = steps.split(' ').map(Number);
      const label = from == to ? `step ${whole(from)}` : `steps ${whole(from)} to ${whole(to)}`;
      return {step: (from + to) / 2, label, mean, range: low ? ` ${low} to ${high}` : ''};
    })}));
  const nearest = (points, step) =>
    points.reduce((a, b) => Math.abs(b.step - step) < Math.abs(a.step - step) ? b : a);
  plot.onpointerleave = event => event.pointerType == 'touch' || clear();
  plot.onpointercancel = clear;
  plot.onpointermove = plot.onpointerdown = event => {
    clear();
    if (!lines.length) return;
    const box = plot.getBoundingClientRect(), step = first + extent * (event.clientX - box.left) / box.width;
    const at = nearest(lines.map(line => nearest(line.points, step)), step);
    const x = box.width * (at.step - first) / extent;
    add(plot, 'div', 'cursor', '').style.left = x + 'px';
    const tip = add(plot, 'div', 'tip', '');
    add(tip, 'small', '', at.label);
    for (const {key, points} of lines) {
      const point = nearest(points, at.step), row = add(tip, 'div', key.className, '');
      add(row, 'bdi', '', key.textContent);
      add(row, 'b', '', ' ' + point.mean);
      add(row, 'small', '', point.label == at.label ? point.range : ` at ${point.label}`);
    }
    tip.style.left = Math.max(0, x + 12 + tip.offsetWidth < box.width ? x + 12 : x - 12 - tip.offsetWidth) + 'px';
  };
}
