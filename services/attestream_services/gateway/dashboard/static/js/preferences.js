// What this browser remembers. Where storage is blocked, a choice lasts until the page is closed.

const chosen = new Map();

export function recall(name) {
  try {
    return localStorage.getItem(`attestream.${name}`);
  } catch {
    return chosen.get(name) ?? null;
  }
}

export function remember(name, value) {
  try {
    localStorage.setItem(`attestream.${name}`, value);
  } catch {
    chosen.set(name, value);
  }
}

/** Until someone chooses, the theme is the system's. */
export function applyTheme() {
  document.documentElement.dataset.theme = recall("theme") ?? "system";
}

export function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  remember("theme", (recall("theme") ?? system) === "dark" ? "light" : "dark");
  applyTheme();
}
