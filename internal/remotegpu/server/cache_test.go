package server

import (
	"crypto/sha256"
	"testing"
)

func TestCacheReturnsOnlyWhatHasTheHash(t *testing.T) {
	file, err := createCacheFile()
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	c := moduleCache{file: file}
	hash := func(text string) [32]byte { return sha256.Sum256([]byte(text)) }
	c.put(hash("old"), []byte("old"))
	c.put(hash("kept"), []byte("kept"))
	c.put(hash("claimed"), []byte("another"))
	c.writePlace(cacheEndAt, place{Start: cacheBytes - 2})
	c.put(hash("new"), []byte("new"))
	for text, want := range map[string]string{"old": "", "kept": "kept", "claimed": "", "new": "new", "absent": ""} {
		if got := c.get(hash(text)); string(got) != want {
			t.Errorf("for %q: got %q, want %q", text, got, want)
		}
	}
}
