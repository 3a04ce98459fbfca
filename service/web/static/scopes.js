// Arranges tensors into the map's rows: by role, then by scope, in the order of execution.

/** @typedef {import("./types.js").Tensor} Tensor */

/**
 * @typedef {object} Scope A role, a scope within one, or a single tensor.
 * @property {string} key
 * @property {string} label
 * @property {Tensor[]} tensors All that are below it.
 * @property {Scope[]} children None for a tensor.
 */

/**
 * @typedef {object} MapRow
 * @property {string} key
 * @property {string} label
 * @property {number} depth
 * @property {Tensor[]} tensors Those that its cells stand for.
 * @property {"open" | "folded"} [fold]
 * @property {string} [section] For a band: its role's title.
 * @property {number} [rank]
 * @property {number} [movedAt]
 */

// Most failures begin in the forward pass, so its bands hold fewer tensors.
const FORWARD_WEIGHT = 4;

/** In the order in which damage travels through a step. */
export const ROLES = new Map([
  ["activation", "Activations"],
  ["local_gradient", "Local gradients"],
  ["gradient", "Gradients"],
  ["optimizer", "Optimizer state"],
  ["weight", "Weights"],
  ["other", "Other"],
]);

/**
 * A tensor gets another id if its type or its device changes, as it may at a restart.
 * @param {Tensor[]} listed
 */
export function joinedByName(listed) {
  /** @type {Map<string, Tensor>} */
  const tensors = new Map();
  for (const { id, name, role } of listed) {
    const key = `${role}:${name}`;
    if (!tensors.has(key)) tensors.set(key, { id, ids: [], name, role });
    tensors.get(key)?.ids.push(id);
  }
  return [...tensors.values()];
}

/** @type {(key: string, label: string, tensors?: Tensor[]) => Scope} */
const scope = (key, label, tensors = []) => ({ key, label, tensors, children: [] });

/**
 * An index stays with its list, as in `blocks.3`, and a second index begins a part of that.
 * @param {string} name
 */
const parentOf = (name) => /^(.*)(?:\/|(?<=\.\d+)\.|\.(?!\d+(?:[./]|$)))/s.exec(name)?.[1] ?? "";

/**
 * Experts run in any order, and rare ones are listed last. This puts each list in order again.
 * @param {Scope[]} siblings
 */
function byIndex(siblings) {
  /** @type {Map<string, number>} */
  const places = new Map();
  const keyed = siblings.map((node, i) => {
    const [, list = node.key, index = "0"] = /^(.*)\.(\d+)$/s.exec(node.label) ?? [];
    if (!places.has(list)) places.set(list, i);
    return { node, place: places.get(list) ?? i, index: Number(index) };
  });
  return keyed.sort((a, b) => a.place - b.place || a.index - b.index).map(({ node }) => node);
}

/** @type {(node: Scope, parent: string) => Scope} */
function tidied(node, parent) {
  if (node.children.length === 1) return tidied(node.children[0], parent);
  const own = node.label === parent ? "(output)" : node.label.slice(parent ? parent.length + 1 : 0);
  const children = byIndex(node.children).map((child) => tidied(child, node.label));
  const tensors = children.length > 0 ? children.flatMap((child) => child.tensors) : node.tensors;
  return { key: node.key, label: own, tensors, children };
}

/** @type {(role: string, title: string, tensors: Tensor[]) => Scope} */
function roleTree(role, title, tensors) {
  const root = scope(role, title);
  /** @type {Map<string, Scope>} */
  const scopes = new Map([["", root]]);
  /** @type {(name: string) => Scope} */
  function scopeNamed(name) {
    let found = scopes.get(name);
    if (!found) {
      found = scope(`${role}:${name}`, name);
      scopes.set(name, found);
      scopeNamed(parentOf(name)).children.push(found);
    }
    return found;
  }
  for (const tensor of tensors) {
    // A module's output has the name of the scope that holds its parts.
    scopeNamed(tensor.name).children.push(scope(String(tensor.id), tensor.name, [tensor]));
  }
  root.children = byIndex(root.children).map((child) => tidied(child, ""));
  root.tensors = root.children.flatMap((child) => child.tensors);
  return root;
}

/** @param {string} filter A regular expression, or plain text where it is not one. */
function matcher(filter) {
  try {
    const pattern = new RegExp(filter, "i");
    return (/** @type {string} */ name) => name.includes(filter) || pattern.test(name);
  } catch {
    return (/** @type {string} */ name) => name.includes(filter);
  }
}

/** @type {(tensors: Tensor[], filter: string, only: string | null) => Scope[]} */
export function treeOf(tensors, filter, only) {
  const matches = matcher(filter);
  const chosen = tensors.filter(({ name, role }) => (!only || role === only) && matches(name));
  return [...ROLES]
    .map(([role, title]) => roleTree(role, title, chosen.filter((each) => each.role === role)))
    .filter((root) => root.tensors.length > 0);
}

/** @type {(nodes: Scope[], folded: Set<string>, depth?: number) => MapRow[]} */
export function listRows(nodes, folded, depth = 0) {
  return nodes.flatMap(({ key, label, tensors, children }) => {
    if (children.length === 0) return [{ key, label, depth, tensors }];
    if (folded.has(key)) return [{ key, label, depth, tensors, fold: "folded" }];
    /** @type {MapRow} */
    const heading = { key, label, depth, tensors: [], fold: "open" };
    return [heading, ...listRows(children, folded, depth + 1)];
  });
}

const ROLE_MARKS = new Map([
  ["local_gradient", " local grad"],
  ["gradient", " grad"],
]);

/**
 * Those that moved come in that order, and the rest after them.
 * @type {(roots: Scope[], movers: import("./types.js").Mover[]) => MapRow[]}
 */
export function moverRows(roots, movers) {
  const places = new Map(movers.map(({ name, role }, i) => [`${role}:${name}`, i]));
  const placeOf = (/** @type {Tensor} */ { name, role }) =>
    places.get(`${role}:${name}`) ?? movers.length;
  return roots
    .flatMap((root) => root.tensors)
    .sort((a, b) => placeOf(a) - placeOf(b))
    .map((tensor) => ({
      key: String(tensor.id),
      label: tensor.name + (ROLE_MARKS.get(tensor.role) ?? ""),
      depth: 0,
      tensors: [tensor],
      movedAt: movers[placeOf(tensor)]?.step,
    }));
}

/**
 * A scope that holds most of a role, such as `base_model.model`, tells no row from another.
 * @type {(node: Scope, all: number) => Scope[]}
 */
const landmarksOf = (node, all) =>
  node.children.flatMap((child) => {
    const holdsMost = child.children.length > 0 && child.tensors.length > 0.7 * all;
    return holdsMost ? landmarksOf(child, all) : [child];
  });

/**
 * At most about `most` rows that together hold every tensor. Each is labelled with its scope.
 * @type {(roots: Scope[], most: number) => MapRow[]}
 */
export function bandRows(roots, most) {
  const count = roots.reduce((sum, root) => sum + root.tensors.length, 0);
  const weight = (/** @type {Scope} */ root) => (root.key === "activation" ? FORWARD_WEIGHT : 1);
  const total = roots.reduce((sum, root) => sum + weight(root) * root.tensors.length, 0);
  return roots.flatMap((root) => {
    const size = count <= most ? 1 : Math.ceil(total / most / weight(root));
    const landmarks = landmarksOf(root, root.tensors.length);
    const labels = landmarks.flatMap(({ label, tensors }) => tensors.map(() => label));
    return Array.from({ length: Math.ceil(root.tensors.length / size) }, (_, i) => {
      const tensors = root.tensors.slice(i * size, (i + 1) * size);
      const key = tensors.map((tensor) => tensor.id).join();
      return { key, label: labels[i * size], depth: 0, tensors, section: root.label };
    });
  });
}
