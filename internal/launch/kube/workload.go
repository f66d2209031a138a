package kube

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A site is where a document has a pod template.
type site struct {
	document int
	path     string // the keys that lead to it, with dots between them
	pod      object
	around   []object // the mappings on that path, outermost first
}

// findSites appends the pod templates below a part of a document.
func findSites(sites []site, part any, at site) []site {
	switch part := part.(type) {
	case []any:
		for i, item := range part {
			sites = findSites(sites, item, site{at.document, fmt.Sprintf("%s[%d]", at.path, i), nil, at.around})
		}
	case object:
		spec, _ := part["spec"].(object)
		if strings.HasSuffix(at.path, ".template") && spec != nil && spec["template"] == nil {
			at.pod = part
			return append(sites, at)
		}
		for _, key := range slices.Sorted(maps.Keys(part)) {
			sites = findSites(sites, part[key], site{at.document, at.path + "." + key, nil, append(slices.Clip(at.around), part)})
		}
	}
	return sites
}

// findTemplate picks the pod template of a file: its only one, or that of the workers.
func findTemplate(documents []object) (*Template, error) {
	var sites []site
	var kinds []string
	for i, top := range documents {
		found := findSites(nil, top, site{document: i})
		switch kind := top["kind"]; {
		case found != nil:
		case kind == "Pod":
			found = []site{{i, "", object{"metadata": kept(top["metadata"], "labels", "annotations"), "spec": top["spec"]}, []object{top}}}
		case kind == nil && top["spec"] == nil && top["metadata"] == nil:
			found = []site{{document: i, pod: object{"spec": top}}}
		case kind == nil:
			found = []site{{document: i, pod: top}}
		}
		sites, kinds = append(sites, found...), append(kinds, fmt.Sprint(top["kind"]))
	}
	if len(sites) == 0 {
		return nil, errors.New(strings.TrimSuffix("it holds no pod template, only: "+strings.Join(kinds, ", "), ", only: "))
	}
	chosen := slices.DeleteFunc(slices.Clone(sites), func(s site) bool {
		return len(sites) > 1 && (!strings.Contains(strings.ToLower(s.path), ".worker.") || s.document != sites[0].document)
	})
	if len(chosen) != 1 || sites[len(sites)-1].document != sites[0].document {
		var places []string
		for _, s := range sites {
			places = append(places, strings.TrimPrefix(kinds[s.document], "<nil>")+s.path)
		}
		return nil, fmt.Errorf("it holds %d pod templates %q; keep the one that runs the ranks", len(sites), places)
	}
	s := chosen[0]
	for key := range s.pod {
		if key != "metadata" && key != "spec" {
			return nil, fmt.Errorf("a pod template has metadata and spec, but no %q", key)
		}
	}
	t := &Template{pod: s.pod, others: slices.Delete(slices.Clone(documents), s.document, s.document+1)}
	t.takeWorkload(s, kinds[s.document])
	return t, nil
}

// kept returns those keys of a mapping.
func kept(part any, keys ...string) object {
	mapping, _ := clone(part).(object)
	maps.DeleteFunc(mapping, func(key string, _ any) bool { return !slices.Contains(keys, key) })
	return mapping
}

// ownSettings are the parts of a Job's spec that follow from how ranks run.
var ownSettings = []string{"completions", "parallelism", "completionMode", "backoffLimit", "backoffLimitPerIndex",
	"maxFailedIndexes", "successPolicy", "selector", "manualSelector"}

// takeWorkload keeps what a Job can have of the objects around the pod template, and notes the rest.
func (t *Template) takeWorkload(s site, kind string) {
	if s.around == nil {
		return
	}
	t.metadata = kept(s.around[0]["metadata"], "namespace", "labels", "annotations")
	if kind == "Pod" { // the pods have the rest
		t.metadata = kept(t.metadata, "namespace")
	}
	for _, key := range slices.Sorted(maps.Keys(kept(s.around[0]["metadata"], "finalizers", "ownerReferences"))) {
		t.LeftOut = append(t.LeftOut, kind+".metadata."+key)
	}
	keys := strings.Split(s.path, ".")[1:]
	isJob := kind == "Job" || strings.HasSuffix(s.path, "emplate.spec.template")
	for depth := 1; depth < len(s.around); depth++ {
		next, _, _ := strings.Cut(keys[depth], "[")
		for _, key := range slices.Sorted(maps.Keys(s.around[depth])) {
			switch value := s.around[depth][key]; {
			case key == next:
			case isJob && depth == len(s.around)-1 && !slices.Contains(ownSettings, key):
				t.settings = merge(t.settings, object{key: value})
			case isJob && depth == len(s.around)-2 && key == "metadata":
				t.metadata = merge(t.metadata, kept(value, "labels", "annotations"))
			case isJob && depth == len(s.around)-1 && key == "successPolicy":
				t.successPolicy = value
				fallthrough
			default:
				t.LeftOut = append(t.LeftOut, kind+"."+strings.Join(append(slices.Clip(keys[:depth]), key), "."))
			}
		}
	}
	// No index fails alone, and Kubernetes refuses a rule that would have one do so.
	policy, _ := t.settings["podFailurePolicy"].(object)
	rules, _ := policy["rules"].([]any)
	for _, rule := range rules {
		if rule, _ := rule.(object); rule["action"] == "FailIndex" {
			rule["action"] = "FailJob"
		}
	}
	for _, key := range []string{"labels", "annotations"} {
		if entries, ok := t.metadata[key].(object); ok {
			maps.DeleteFunc(entries, func(name string, _ any) bool {
				return isControllers(name) || strings.HasPrefix(name, "kubectl.kubernetes.io/") || name == "deployment.kubernetes.io/revision"
			})
		}
	}
}

// merge returns a copy of base in which over's values win, also within mappings.
func merge(base, over object) object {
	merged := clone(base).(object)
	for key, value := range over {
		inner, isInner := merged[key].(object)
		if mapping, ok := value.(object); ok && isInner {
			value = merge(inner, mapping)
		}
		merged[key] = clone(value)
	}
	return merged
}
