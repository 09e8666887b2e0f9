// All that a link must carry is in the fragment: `#/<namespace>/<path>?<params>`.

import { queryString } from "./api.js";
import { escapeId, unescapeId } from "./ids.js";
import { changePlace } from "./places.js";
import { useLayoutEffect, useState } from "./ui.js";

let usual = "default";

/** Sets the namespace of an address that names none. */
export const preferNamespace = (namespace = "default") => (usual = namespace);

function currentRoute() {
  const [path, ...query] = location.hash.slice(1).split("?");
  const [namespace = usual, ...segments] = path.split("/").filter(Boolean).map(unescapeId);
  return { namespace, path: segments, params: new URLSearchParams(query.join("?")) };
}

export const namesNamespace = () => /^#\/*[^/?]/.test(location.hash);

const followers = new Set();
let followed = location.hash;

function follow() {
  if (followed === location.hash) return;
  followed = location.hash;
  changePlace();
  followers.forEach((setRoute) => setRoute(currentRoute()));
}
addEventListener("hashchange", follow);

export function useRoute() {
  const [route, setRoute] = useState(currentRoute);
  useLayoutEffect(() => {
    followers.add(setRoute);
    return () => followers.delete(setRoute);
  }, []);
  return route;
}

export function href(path, params = {}, namespace = currentRoute().namespace) {
  return `#/${[namespace, ...path].map(escapeId).join("/")}${queryString(params)}`;
}

export const paramsOf = (params) =>
  Object.fromEntries([...params.keys()].map((name) => [name, params.getAll(name)]));

/** A link to this page with some parameters changed. Null removes one. */
export function hrefWith(changes) {
  const { path, params } = currentRoute();
  return href(path, { ...paramsOf(params), ...changes });
}

/** The page changes before the next key is handled. `hashchange` can come several keys later. */
export function go(link) {
  location.assign(link);
  follow();
}

/** Goes on without adding to the history. */
export function redirect(link) {
  location.replace(link);
  follow();
}

export const amend = (changes) => redirect(hrefWith(changes));
