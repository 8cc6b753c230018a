// Which view the address names, and the theme.

const VIEWS = { overview, compare, scaling, bandwidth, history: overTime };
const view = document.getElementById("view");
const filters = document.getElementById("filters");
const themeButton = document.getElementById("theme");

function route() {
  const start = runs.length === 1 ? addressOf(runs[0]) : "#overview";
  const [name, ...ids] = (location.hash || start).slice(1).split("/");
  if (Object.hasOwn(VIEWS, name)) return { name, build: VIEWS[name] };
  const some = ids.map((id) => runsById.get(decodeURIComponent(id)));
  if (!some.length || some.includes(undefined)) {
    return { name, build: () => empty("This report holds no such run.") };
  }
  return { name, build: () => (some.length > 1 ? overlayPage : runPage)(...some) };
}

let latestRendering = 0;

async function render() {
  const own = ++latestRendering;
  const { name, build } = route();
  discardCharts();
  const content = await build();
  if (own !== latestRendering) return;
  filters.hidden = !Object.hasOwn(VIEWS, name);
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  }
  fill(view, content);
  view.dataset.name = name;
}

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  themeButton.textContent = isDark ? "Light" : "Dark";
  themeButton.onclick = () => setTheme(!isDark);
  render();
}

// Charts are laid out for their width. A phone's height changes with every scroll.
let width = innerWidth;
let resizing;
addEventListener("resize", () => {
  if (innerWidth === width) return;
  width = innerWidth;
  clearTimeout(resizing);
  resizing = setTimeout(render, 150);
});
addEventListener("hashchange", () => render().then(() => scrollTo(0, 0)));

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => setTheme(prefersDark.matches);
setUpFilters(filters, render);
setTheme(prefersDark.matches);
