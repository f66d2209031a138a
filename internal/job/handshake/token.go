package handshake

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const maxToken = 4 << 10

// UserToken returns the secret in ~/.tutti/token, and makes that file if there is none. Processes that
// do so at once, also on hosts that share the folder, get one secret.
func UserToken() (string, error) {
	home, err := os.UserHomeDir()
	if err != nil {
		return "", errors.New("there is no home folder to keep a token in")
	}
	path := filepath.Join(home, ".tutti", "token")
	token, err := readToken(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = writeToken(path); err == nil {
			token, err = readToken(path)
		}
	}
	if err != nil {
		return "", fmt.Errorf("cannot keep a token in the home folder: %w", err)
	}
	return token, nil
}

func readToken(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.Mode().Perm()&0o077 != 0 {
		return "", fmt.Errorf("others have access to %s (delete it to get a new one)", path)
	}
	text, err := io.ReadAll(io.LimitReader(file, maxToken+1))
	token := strings.TrimSpace(strings.NewReplacer("\ufeff", "", "\x1a", "", "\r", "\n").Replace(string(text)))
	switch {
	case err != nil:
	case token == "" || len(text) > maxToken:
		err = fmt.Errorf("%s is empty or over %d bytes (delete it to get a new one)", path, maxToken)
	case strings.ContainsAny(token, "\x00\n"): // such a secret would differ from the one that the user sees
		err = fmt.Errorf("%s must hold the secret alone, on one line, in UTF-8 (delete it to get a new one)", path)
	}
	return token, err
}

// writeToken links a complete file into place, which is atomic on NFS too. Losing that race is no error.
func writeToken(path string) error {
	if err := os.Mkdir(filepath.Dir(path), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	file, err := os.CreateTemp(filepath.Dir(path), "new-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	_, err = file.WriteString(rand.Text() + "\n")
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Link(file.Name(), path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
