// Package datasettest gives the examples' tests their data.
package datasettest

import (
	"encoding/binary"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/tutti/tutti/examples/internal/dataset"
	"github.com/tutti/tutti/internal/testenv"
)

// Real returns the folder of Fashion-MNIST itself.
func Real(t testing.TB) string {
	if _, err := os.Stat(dataset.DefaultDir); err != nil {
		testenv.Lacks(t, "Debian's dataset-fashion-mnist")
	}
	return dataset.DefaultDir
}

// Small returns a folder with unzipped training and test sets of n images each, which are quick to
// learn: the label says where a bright stripe lies on the noise.
func Small(t testing.TB, n int) string {
	dir, random := t.TempDir(), rand.New(rand.NewPCG(1, 1))
	for _, prefix := range []string{"train", "t10k"} {
		images, _ := binary.Append(nil, binary.BigEndian, []uint32{0x803, uint32(n), 28, 28})
		labels, _ := binary.Append(nil, binary.BigEndian, []uint32{0x801, uint32(n)})
		for range n {
			image, label := make([]byte, dataset.Pixels), random.IntN(dataset.Classes)
			for x := range 28 {
				image[random.IntN(len(image))] = byte(random.Uint32())
				image[label*2*28+x] = 255
			}
			images, labels = append(images, image...), append(labels, byte(label))
		}
		for name, content := range map[string][]byte{"-images-idx3-ubyte": images, "-labels-idx1-ubyte": labels} {
			if err := os.WriteFile(filepath.Join(dir, prefix+name), content, 0o666); err != nil {
				t.Fatal(err)
			}
		}
	}
	return dir
}
