// All that a link must carry is in the fragment: `#/<namespace>/<path>?<params>`.

import { queryString } from "./api.js";
import { escapeId, unescapeId } from "./ids.js";
import { useLayoutEffect, useState } from "./ui.js";

let usual = "default";

/** Sets the namespace of an address that names none. */
export const preferNamespace = (namespace = "default") => (usual = namespace);

function currentRoute() {
  const [path, ...query] = location.hash.slice(1).split("?");
  const [namespace = usual, ...segments] = path.split("/").filter(Boolean).map(unescapeId);
  return { namespace, path: segments, params: new URLSearchParams(query.join("?")) };
}

export function useRoute() {
  const [route, setRoute] = useState(currentRoute);
  useLayoutEffect(() => {
    const follow = () => setRoute(currentRoute());
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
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

export const go = (link) => location.assign(link);

/** Changes parameters without adding to the history. */
export const amend = (changes) => location.replace(hrefWith(changes));
