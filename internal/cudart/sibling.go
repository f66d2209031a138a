//go:build linux

package cudart

import (
	"slices"

	"github.com/tutti/tutti/internal/remotegpu/library"
)

// A sibling is the contents of one of several kept descriptors that were filled together, such as the candidates of a
// heuristic. Programs put the same questions to each in turn, hundreds for one convolution. So a question to one is put
// to all in the same round trip, and the answers are remembered.
type sibling struct {
	holder  *descriptor // that was first filled with it
	family  []*sibling
	answers map[string]siblingAnswer
}

type siblingAnswer struct {
	reply  library.Reply
	filled *sibling // if the question fills a descriptor
}

// relate notes that some descriptors have been filled together.
func relate(all []*descriptor) {
	family := make([]*sibling, len(all))
	for i, o := range all {
		if o.contents = nil; len(all) > 1 {
			family[i] = &sibling{holder: o, family: family, answers: map[string]siblingAnswer{}}
			o.contents = family[i]
		}
	}
}

// inspect reads a kept descriptor.
func (r *request) inspect(o *descriptor, c library.Call) (library.Reply, error) {
	targets, own := r.kept[1:], o.contents
	if own == nil || len(targets) > 1 {
		reply, err := r.ask(c)
		if relate(targets); len(targets) > 1 {
			for _, t := range targets[min(c.Filled(reply), len(targets)):] {
				t.contents = nil
			}
		}
		return reply, err
	}
	key := c.About(0, 0).Key()
	if len(targets) == 1 {
		key += targets[0].calls[0].Key()
	}
	known, ok := own.answers[key]
	switch {
	case !ok:
		return r.askFamily(o, c, key, targets)
	case len(targets) == 0:
		return known.reply, nil
	}
	targets[0].contents = known.filled
	return known.reply, r.tell(c)
}

// askFamily puts a question to o, and to its siblings that are still held. If the question has a target to fill, each
// of those fills one of its own.
func (r *request) askFamily(o *descriptor, c library.Call, key string, targets []*descriptor) (library.Reply, error) {
	asked, calls, filled := []*sibling{o.contents}, []library.Call{c}, slices.Clone(targets)
	for _, s := range o.contents.family {
		if _, known := s.answers[key]; known || s == o.contents || s.holder.contents != s {
			continue
		}
		var target uintptr
		if len(targets) == 1 {
			spare := &descriptor{kind: targets[0].kind}
			spare.id = state.descriptors.add(spare)
			if err := r.keep(spare, targets[0].calls[0]); err != nil {
				return library.Reply{}, err
			}
			target, filled, s.holder.spares = spare.id, append(filled, spare), append(s.holder.spares, spare)
		}
		asked, calls = append(asked, s), append(calls, c.About(uint64(s.holder.id), uint64(target)))
	}
	relate(filled)
	contents := make([]*sibling, len(asked))
	for i, t := range filled {
		contents[i] = t.contents
	}
	replies, errs := r.askAll(calls)
	for i, s := range asked {
		if errs[i] == nil {
			s.answers[key] = siblingAnswer{replies[i], contents[i]}
		} else if i < len(filled) {
			filled[i].contents = nil
		}
	}
	return replies[0], errs[0]
}
