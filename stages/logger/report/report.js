const add = (to, tag, kind, text) =>
  to.appendChild(Object.assign(document.createElement(tag), {className: kind, textContent: text}));
const whole = number => number.toLocaleString('en');
const clear = () => document.querySelectorAll('.cursor,.tip').forEach(each => each.remove());
const number = text => parseFloat(text.replaceAll(',', '')) / (text.endsWith('%') ? 100 : 1);
const LEAST_SMOOTHED_POINTS = 30, smoothers = [];

/* At each point, a line fitted to its neighbours under a bell curve. Unlike a moving average, it does not lag. */
function smooth(points, width) {
  return points.map(({step, value}) => {
    if (!isFinite(value)) return NaN;
    let all = 0, x = 0, xx = 0, y = 0, xy = 0, least = value, most = value;
    for (const other of points) {
      const gap = (other.step - step) / width;
      if (Math.abs(gap) > 3 || !isFinite(other.value)) continue;
      const weight = Math.exp(-gap * gap / 2);
      all += weight, x += weight * gap, xx += weight * gap * gap, y += weight * other.value;
      xy += weight * gap * other.value;
      least = Math.min(least, other.value), most = Math.max(most, other.value);
    }
    const spread = all * xx - x * x;
    return Math.min(Math.max(spread > 1e-9 ? (xx * y - x * xy) / spread : y / all, least), most);
  });
}

/* Returns what draws the smoothed line over the raw one, given an amount from 0 to 1. At 1 the bell is a tenth of
 * the line wide, or five points if that is more. */
function smoother(plot, raw, points) {
  const {first, last, low, high, log} = plot.dataset, scale = log == undefined ? Number : Math.log;
  const path = raw.parentNode.appendChild(raw.cloneNode());
  path.classList.add('smooth');
  return amount => {
    const share = Math.max(amount ** 2 / 10, 5 * amount / points.length);
    const values = share ? smooth(points, share * (points.at(-1).step - points[0].step)) : [];
    plot.classList.toggle('smoothed', share > 0);
    points.forEach((point, i) => point.smoothed = values[i]);
    path.setAttribute('d', values.map((value, i) => {
      const place = (scale(Math.min(Math.max(value, low), high)) - scale(low)) / (scale(high) - scale(low));
      const x = 1000 * (points[i].step - first) / (last - first), y = 1000 * (1 - place);
      return isFinite(value) ? `${isFinite(values[i - 1]) ? 'L' : 'M'}${x.toFixed(1)} ${y.toFixed(1)}` : '';
    }).join(''));
  };
}

const like = (text, value) => text.endsWith('%') ? (100 * value).toFixed(1) + '%'
  : /[.e]/.test(text) ? value.toPrecision(5) : whole(Math.round(value));
for (const plot of document.querySelectorAll('.plot')) {
  const first = +plot.dataset.first, extent = plot.dataset.last - first;
  const lines = [...plot.parentNode.querySelectorAll('.key')].map(key => ({key, points:
    key.dataset.values.split(';').map(text => {
      const [steps, mean, low, high] = text.split('|'), [from, to] = steps.split(' ').map(Number);
      const label = from == to ? `step ${whole(from)}` : `steps ${whole(from)} to ${whole(to)}`;
      return {step: (from + to) / 2, label, mean, value: number(mean), range: low ? ` ${low} to ${high}` : ''};
    })}));
  const paths = plot.querySelectorAll('.line');
  lines.forEach(({key, points}, i) => {
    if (!key.classList.contains('noisy')) return;
    if (points.length >= LEAST_SMOOTHED_POINTS) smoothers.push(smoother(plot, paths[i], points));
    else paths[i].classList.remove('noisy');
  });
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
      if (isFinite(point.smoothed)) add(row, 'small', '', ` smoothed ${like(point.mean, point.smoothed)}`);
      add(row, 'small', '', point.label == at.label ? point.range : ` at ${point.label}`);
    }
    tip.style.left = Math.max(0, x + 12 + tip.offsetWidth < box.width ? x + 12 : x - 12 - tip.offsetWidth) + 'px';
  };
}
const control = document.getElementById('smoothing'), slider = control.querySelector('input');
slider.oninput = () => smoothers.forEach(draw => draw(slider.value / slider.max));
control.hidden = !smoothers.length;
slider.oninput();
