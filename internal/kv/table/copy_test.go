package table

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tutti/tutti/internal/kv/optimizer"
)

func contents(entries iter.Seq[Entry]) map[uint64]string {
	all := map[uint64]string{}
	for e := range entries {
		all[e.ID] += fmt.Sprint(e)
	}
	return all
}

func TestCursorsAndSnapshotsCopyATableThatGoesOn(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		config := Config{Width: 1, Uniform: 1, Admit: rapid.IntRange(0, 3).Draw(t, "admit"), Evict: rapid.IntRange(0, 6).Draw(t, "evict")}
		o := optimizer.New(optimizer.Adagrad, 1)
		original, replica := New(config, o), New(config, o)
		defer original.Free()
		defer replica.Free()
		push := func(most int, tables ...*Table) {
			for range rapid.IntRange(0, most).Draw(t, "pushes") {
				b := Batch{IDs: rapid.SliceOfN(rapid.Uint64Range(0, 15), 0, 8).Draw(t, "ids")}
				for i := range b.IDs {
					b.Rows = append(b.Rows, float32(i+1))
				}
				for _, table := range tables {
					if err := table.Push(1, Batch{b.IDs, slices.Clone(b.Rows)}); err != nil {
						t.Fatal(err)
					}
				}
			}
		}
		push(12, original)

		then, snapshot := contents(original.Entries(false)), original.Snapshot()
		got := contents(func(yield func(Entry) bool) {
			for snapshot.Next(false, 1, func(e Entry) { yield(e) }) {
				push(2, original)
			}
		})
		if snapshot.Close(); !maps.Equal(got, then) {
			t.Fatalf("the snapshot has %v, want %v", got, then)
		}

		replica.Resume(original.Pushes())
		for cursor := (Cursor{Table: original}); ; push(2, original, replica) {
			if piece, candidates := cursor.Next(1); piece == nil {
				break
			} else if err := replica.Overwrite(piece, candidates); err != nil {
				t.Fatal(err)
			}
		}
		push(6, original, replica)
		for _, candidates := range []bool{false, true} {
			if got, want := contents(replica.Entries(candidates)), contents(original.Entries(candidates)); !maps.Equal(got, want) {
				t.Fatalf("the replica has %v, want %v", got, want)
			}
		}
	})
}
