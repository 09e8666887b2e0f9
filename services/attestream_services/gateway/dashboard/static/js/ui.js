// Preact and htm, for every other module.
//
// Preact's module builds find each other by a bare name, which needs an import map, which is inline script.
// So index.html loads its UMD builds, which meet on the global object.

import htm from "../vendor/htm/htm.module.js";

export const { createContext, render } = globalThis.preact;
export const { useContext, useEffect, useErrorBoundary, useLayoutEffect, useMemo, useRef, useState } =
  globalThis.preactHooks;
export const html = htm.bind(globalThis.preact.h);
