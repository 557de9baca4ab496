// Replaces only the sections that have changed, and none in which text is selected.
const PAUSE = 500;
const shown = new Map();
let isPressed = false;
document.title = "Dask: gpuflow";
addEventListener("pointerdown", () => (isPressed = true));
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (isPressed = false));

function replace(section, html) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && section.contains(selection.anchorNode);
  if (shown.get(section.id) === html || isSelected || isPressed) return;
  const scrolled = section.querySelector(".scroll")?.scrollTop;
  section.innerHTML = html;
  shown.set(section.id, html);
  section.querySelector(".scroll")?.scrollTo(0, scrolled);
}

async function refresh() {
  if (!document.hidden) {
    const text = await fetch(location.href).then((reply) => reply.text()).catch(() => "");
    const page = new DOMParser().parseFromString(text, "text/html");
    const sections = page.querySelectorAll("main > section");
    document.getElementById("offline").hidden = sections.length > 0;
    for (const fresh of sections) replace(document.getElementById(fresh.id), fresh.innerHTML);
  }
  setTimeout(refresh, PAUSE);
}
setTimeout(refresh, PAUSE);
